// What a user may choose about an engine. An unset value gets a default that suits the device.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/json.h"
#include "engine/setup/adapter_options.h"
#include "engine/setup/mesh_options.h"
#include "engine/setup/speculation_options.h"
#include "engine/setup/tier_options.h"
#include "sched/options.h"

namespace sapwood {

enum class Device : uint8_t { kAuto, kCuda, kCpu, kRef };
enum class Precision : uint8_t { kAuto, kBFloat16, kFloat16, kFloat32 };
enum class CacheType : uint8_t { kAuto, kBFloat16, kFp8, kFp8E5M2 };
enum class LoadFormat : uint8_t { kSafetensors, kDummy };

// Where the files are.
struct ModelSource {
  std::string model_path;      // a folder or a hub id
  std::string tokenizer_path;  // empty: the model's
  std::string revision;        // empty: main
  std::string chat_template;   // a file; empty: the tokenizer's own
};

struct ImageOptions {
  bool required = false;
  bool disabled = false;
  Json processor_overrides = Json::object();
  std::optional<int> cache_tokens;
};

struct EngineOptions {
  ModelSource source;
  LoadFormat load_format = LoadFormat::kSafetensors;
  std::string quantization;  // empty: what the checkpoint says
  Json config_overrides = Json::object();
  bool skip_tokenizer = false;
  bool is_embedding = false;
  ImageOptions images;
  std::optional<int> context_tokens;
  std::optional<int64_t> seed;  // of dummy weights, and of requests that bring none

  Device device = Device::kAuto;
  Precision precision = Precision::kAuto;
  int device_index = 0;
  double offload_gib = 0;
  MeshOptions mesh;
  int threads = 0;  // of each rank; 0: its part of all that the process may use
  int max_graph_rows = 512;
  bool disable_graphs = false;
  bool graphs_on_host = false;
  bool deterministic = false;
  std::string tuning_path;  // empty: a folder in the user's cache

  CacheType cache_type = CacheType::kAuto;
  int page_tokens = 16;
  std::optional<double> memory_fraction;
  std::optional<int64_t> max_cache_tokens;
  bool disable_prefix_cache = false;
  TierOptions tiers;

  std::optional<int> chunk_tokens;  // not positive: prompts are split only if they must be
  std::optional<int> max_prefill_tokens;
  std::optional<int> max_running_requests;
  int max_queued_requests = 65536;
  SchedulePolicy policy = SchedulePolicy::kFirstCome;
  double conservativeness = 1;
  bool disable_overlap = false;
  bool overlap_on_host = false;

  SpeculationChoices speculation;
  AdapterOptions adapters;
  std::string weight_version = "default";
};

// What to plan for. By default, the device that the options choose on this machine, as it is now.
struct PlannedDevice {
  std::string gpu;
  std::optional<double> memory_gib;
};

}  // namespace sapwood
