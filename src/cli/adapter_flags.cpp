// The flags of LoRA adapters.
#include "cli/settings.h"
#include "ops/low_rank.h"

namespace sapwood::cli {
namespace {

constexpr int kMaxRank = 1024;

// SGLang's record of one adapter, or a mapping from names to paths.
Status add_records(const Json& object, std::vector<AdapterSource>& sources) {
  if (object["lora_name"].is_string() && object["lora_path"].is_string()) {
    sources.push_back({object["lora_name"].as_string(), object["lora_path"].as_string(),
                       object["pinned"] == Json(true)});
    return Ok{};
  }
  for (const auto& [name, path] : object.as_object()) {
    if (!path.is_string() || name == "lora_name" || name == "lora_path") {
      return invalid("needs both lora_name and lora_path in a JSON object");
    }
    sources.push_back({name, path.as_string()});
  }
  return Ok{};
}

Binding bind_sources(std::vector<AdapterSource>& sources) {
  const auto add = [&sources](std::string_view word) -> Status {
    if (word.starts_with('{')) {
      const Result<Json> object = Json::parse(word);
      return object ? add_records(*object, sources)
                    : invalid("has bad JSON: {}", object.error().message);
    }
    const size_t equals = word.find('=');  // with none, the path is the name too
    sources.push_back({std::string(word.substr(0, equals)), std::string(word.substr(equals + 1))});
    return Ok{};
  };
  const auto value = [&sources] {
    Json records = Json::array();
    for (const auto& [name, path, pinned] : sources) {
      records.push_back(
          Json::object({{"lora_name", name}, {"lora_path", path}, {"pinned", pinned}}));
    }
    return sources.empty() ? Json() : records;
  };
  return {"NAME=PATH...", add, value, [&sources] { sources.clear(); }};
}

Binding bind_names(std::vector<std::string>& names) {
  const auto add = [&names](std::string_view word) -> Status {
    names.emplace_back(word);
    return Ok{};
  };
  return {"NAME...", add, [&names] { return names.empty() ? Json() : Json::array_of(names); },
          [&names] { names.clear(); }};
}

}  // namespace

// clang-format off

FlagGroup adapter_flags(Settings& settings) {
  AdapterOptions& adapters = settings.engine.adapters;
  Binding enabled = bind::toggle(adapters.enabled);
  enabled.value = [&adapters] { return Json(adapters.any()); };
  return {"LoRA", {
    {"enable-lora", enabled,
     "Serve LoRA adapters, which can then be loaded at run time."},
    {"lora-paths", bind_sources(adapters.sources),
     "Adapters to load at start-up, from folders or the hub. It implies --enable-lora."},
    {"max-lora-rank", bind::integer(adapters.max_rank, 1, kMaxRank),
     "The largest rank of any adapter. Default: that of --lora-paths, or with none 64."},
    {"lora-target-modules", bind_names(adapters.targets),
     "The modules that adapters may change, or all, which leaves out experts and shared_experts. Default: those of --lora-paths, or with none all."},
    {"max-device-loras max-loras-per-batch",
     bind::integer(adapters.max_on_device, 1, AdapterBank::kMaxAdapters),
     "How many different adapters can run at once."},
    {"max-host-loras max-loaded-loras", bind::integer(adapters.max_on_host, 1),
     "How many stay in host memory. Others are read again when they are needed. Default: all."},
  }};
}

// clang-format on

}  // namespace sapwood::cli
