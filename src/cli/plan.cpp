// `sapwood plan`: where a device's memory would go, and what its rank would send to others, from
// the model's config alone.
#include "checkpoint/hub.h"
#include "cli/commands.h"
#include "cli/terminal.h"
#include "engine/setup/assembly.h"
#include "engine/setup/capacity.h"
#include "exec/pool.h"
#include "sched/scheduler.h"

namespace sapwood::cli {
namespace {

Json describe_plane(const Footprint& footprint, int group, const Plane& plane) {
  const Retention& retention = footprint.layout.groups[group].retention;
  const bool is_state = retention.kind == Retention::Kind::kSnapshot;
  const int pages = footprint.limits.pages.empty() ? 0 : footprint.limits.pages[group];
  const int entries_per_page = is_state ? 1 : footprint.layout.page_tokens;
  return Json::object({
      {"name", plane.name},
      {"format", plane.format},
      {"layers", plane.layers},
      {"window_tokens", retention.kind == Retention::Kind::kWindow ? retention.tokens : Json()},
      {"entry", is_state ? "state" : "token"},
      {"entry_bytes", plane.page_bytes * plane.layers / entries_per_page},
      {"entries", int64_t{pages} * entries_per_page},
      {"bytes", pages == 0 ? 0 : Pool::bytes({retention, {plane}}, pages)},
  });
}

int longest_sequence_tokens(const CapacityPlan& plan) {
  const Footprint& footprint = plan.footprint;
  if (footprint.missing_bytes > 0) {
    return 0;
  }
  return footprint.layout.groups.empty()
             ? plan.setup.executor.backend.context_tokens
             : Scheduler(footprint.layout, footprint.limits, plan.setup.scheduler)
                   .max_sequence_tokens();
}

Json make_report(const std::string& model, const CapacityPlan& plan) {
  const Footprint& footprint = plan.footprint;
  Json::Array workspaces;
  for (const auto& [purpose, bytes] : footprint.uses) {
    workspaces.push_back(Json::object({{"name", purpose}, {"bytes", bytes}}));
  }
  Json::Array planes;
  for (int group = 0; group < std::ssize(footprint.layout.groups); ++group) {
    for (const Plane& plane : footprint.layout.groups[group].planes) {
      planes.push_back(describe_plane(footprint, group, plane));
    }
  }
  Json::Array traffic;
  for (const auto& [rows, tokens, sent_bytes, meetings] : footprint.traffic) {
    traffic.push_back(Json::object(
        {{"rows", rows}, {"tokens", tokens}, {"sent_bytes", sent_bytes}, {"meetings", meetings}}));
  }
  const int ranks = plan.setup.executor.mesh.devices();
  const int sharers = plan.setup.device == Device::kCuda ? 1 : ranks;  // of the device's memory
  const int longest_tokens = longest_sequence_tokens(plan);
  std::string obstacle = plan.obstacle();
  if (obstacle.empty() && longest_tokens == 0) {
    obstacle =
        "too little cache for any request; raise --max-total-tokens or --mem-fraction-static";
  }
  return Json::object({
      {"model", model},
      {"device", footprint.device},
      {"ranks", ranks},
      {"device_bytes", footprint.memory.total_bytes / sharers},
      {"weight_bytes", footprint.weight_bytes},
      {"offloaded_weight_bytes", footprint.memory.offloaded_bytes},
      {"workspaces", std::move(workspaces)},
      {"cache_planes", std::move(planes)},
      {"total_bytes", footprint.memory.allocated_bytes},
      {"cache_tokens", footprint.cache_tokens},
      {"longest_sequence_tokens", longest_tokens},
      {"traffic", std::move(traffic)},
      {"fits", obstacle.empty()},
      {"obstacle", obstacle.empty() ? Json() : Json(obstacle)},
  });
}

std::string format_line(std::string_view label, const Json& bytes, std::string_view note = "") {
  return sapwood::format("{:<28}{:>12}{}{}\n", label, format_bytes(bytes.as_integer()),
                         note.empty() ? "" : "  ", note);
}

std::string format_plane(const Json& plane) {
  const Json& window = plane["window_tokens"];
  const std::string note = sapwood::format(
      "{} {}s of {} bytes in {} layers{}", plane["entries"].as_integer(),
      plane["entry"].as_string(), plane["entry_bytes"].as_integer(), plane["layers"].as_integer(),
      window.is_null() ? "" : sapwood::format(", window {}", window.as_integer()));
  return format_line("  " + plane["name"].as_string(), plane["bytes"], note);
}

std::string format_traffic(const Json::Array& steps) {
  std::string text = steps.empty() ? "" : "\nSent to other ranks in a step, as calculated\n";
  for (const Json& step : steps) {
    const int64_t tokens = step["tokens"].as_integer();
    text += format_line(
        sapwood::format("  {} of {}", step["rows"] == tokens ? "decode" : "prefill", tokens),
        step["sent_bytes"], sapwood::format("in {} exchanges", step["meetings"].as_integer()));
  }
  return text;
}

std::string format_report(const Json& report) {
  std::string text =
      sapwood::format("{} on {}\n\n", report["model"].as_string(), report["device"].as_string());
  if (const int64_t ranks = report["ranks"].as_integer(); ranks > 1) {
    text += sapwood::format("For each of {} ranks:\n", ranks);
  }
  text += format_line("Weights", report["weight_bytes"]);
  if (report["offloaded_weight_bytes"].as_integer() > 0) {
    text += format_line("Offloaded weights", report["offloaded_weight_bytes"], "in host memory");
  }
  text += "Workspaces\n";
  for (const Json& workspace : report["workspaces"].as_array()) {
    text += format_line("  " + workspace["name"].as_string(), workspace["bytes"]);
  }
  const bool has_cache = !report["cache_planes"].as_array().empty();
  text += has_cache ? "Cache\n" : "";
  for (const Json& plane : report["cache_planes"].as_array()) {
    text += format_plane(plane);
  }
  text += format_line("Total", report["total_bytes"],
                      "of " + format_bytes(report["device_bytes"].as_integer()));
  text += format_traffic(report["traffic"].as_array());
  if (!report["fits"].as_bool()) {
    return text + sapwood::format("\nThere is {}.\n", report["obstacle"].as_string());
  }
  if (!has_cache) {
    return text + sapwood::format("\nNothing is cached, and one text may have up to {} tokens.\n",
                                  report["longest_sequence_tokens"].as_integer());
  }
  return text + sapwood::format("\nThe cache holds {} tokens, and one sequence up to {}.\n",
                                report["cache_tokens"].as_integer(),
                                report["longest_sequence_tokens"].as_integer());
}

// So that reading a model's files needs only its configs.
EngineOptions with_dummy_weights(EngineOptions options) {
  options.skip_tokenizer = true;
  options.load_format = LoadFormat::kDummy;
  return options;
}

}  // namespace

void run_plan(const Settings& settings) {
  const EngineOptions& options = settings.engine;
  const std::filesystem::path folder = resolve_model({.path_or_id = options.source.model_path,
                                                      .revision = options.source.revision,
                                                      .needs_weights = false});
  const ModelFiles files = ModelFiles::read(with_dummy_weights(options), folder);
  const PlannedDevice& device = settings.plan.device;
  const CapacityPlan plan = files.is_encoder() ? plan_capacity(options, *files.embedder, device)
                                               : plan_capacity(options, files.description, device);
  const Json report = make_report(options.source.model_path, plan);
  print(settings.plan.json ? report.dump() + '\n' : format_report(report));
}

}  // namespace sapwood::cli
