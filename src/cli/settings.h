// Everything that flags can set, and the table of those flags.
#pragma once

#include <optional>
#include <string>

#include "base/log.h"
#include "cli/bench/sweep.h"
#include "cli/flag.h"
#include "engine/setup/options.h"
#include "server/server.h"

namespace sapwood::cli {

struct ChatOptions {
  std::string system_prompt;
  Json template_variables = Json::object();
  std::optional<int> max_tokens;
  std::optional<double> temperature;
  std::optional<double> top_p;
};

struct BatchFiles {
  std::string input_path;
  std::string output_path;
};

struct BenchOptions {
  std::string url;  // empty: load the model in this process
  bench::Workload workload;
  bench::Sweep sweep;
  int warmup_requests = 1;
  bool json = false;
};

struct PlanOptions {
  PlannedDevice device;
  bool json = false;
};

struct Settings {
  EngineOptions engine;
  ServerOptions server;
  ChatOptions chat;
  BatchFiles batch;
  BenchOptions bench;
  PlanOptions plan;
  std::string config_path;
  LogLevel log_level = LogLevel::kInfo;
};

// Each group refers to `settings`.
FlagGroup source_flags(Settings& settings);
FlagGroup loading_flags(Settings& settings);
FlagGroup device_flags(Settings& settings);
FlagGroup mesh_flags(Settings& settings);
FlagGroup cache_flags(Settings& settings);
FlagGroup tier_flags(Settings& settings);
FlagGroup image_flags(Settings& settings);
FlagGroup peer_flags(Settings& settings);
FlagGroup scheduling_flags(Settings& settings);
FlagGroup speculation_flags(Settings& settings);
FlagGroup adapter_flags(Settings& settings);
FlagGroup http_flags(Settings& settings);
FlagGroup chat_flags(Settings& settings);
FlagGroup batch_flags(Settings& settings);
FlagGroup bench_flags(Settings& settings);
FlagGroup plan_flags(Settings& settings);

}  // namespace sapwood::cli
