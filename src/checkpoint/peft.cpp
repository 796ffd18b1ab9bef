#include "checkpoint/peft.h"

#include <regex.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>
#include <memory>
#include <utility>

#include "base/text_file.h"
#include "checkpoint/hub.h"
#include "checkpoint/safetensors_header.h"

namespace sapwood {
namespace {

namespace fs = std::filesystem;

constexpr const char* kConfigName = "adapter_config.json";
constexpr const char* kWeightsName = "adapter_model.safetensors";
constexpr std::string_view kWrapper = "base_model.model.";
// PEFT nests a wrapper for each parameter of a module that it adapts.
constexpr std::string_view kWrapped = ".base_layer";

// How the names of a module's two tensors end.
struct FactorNames {
  std::string_view down;
  std::string_view up;
};
constexpr auto kFactorNames = std::to_array<FactorNames>(
    {{".lora_A.weight", ".lora_B.weight"}, {".lora_embedding_A", ".lora_embedding_B"}});

constexpr auto kEnds = std::to_array<std::string_view>({"embed_tokens", "embeddings", "lm_head"});

// Settings that are read here, that concern only training, or that the tensors say as well.
constexpr auto kUnderstood = std::to_array<std::string_view>({"peft_type",
                                                              "peft_version",
                                                              "task_type",
                                                              "auto_mapping",
                                                              "base_model_name_or_path",
                                                              "revision",
                                                              "inference_mode",
                                                              "r",
                                                              "rank_pattern",
                                                              "lora_alpha",
                                                              "alpha_pattern",
                                                              "use_rslora",
                                                              "lora_dropout",
                                                              "target_modules",
                                                              "target_parameters",
                                                              "exclude_modules",
                                                              "layers_to_transform",
                                                              "layers_pattern",
                                                              "fan_in_fan_out",
                                                              "init_lora_weights",
                                                              "eva_config",
                                                              "megatron_core",
                                                              "qalora_group_size",
                                                              "runtime_config",
                                                              "ensure_weight_tying"});

// Other ways to start training also change the base model's weights.
constexpr auto kPlainStarts = std::to_array<std::string_view>({"gaussian", "eva", "orthogonal"});

// What checkpoints put before a language model's layers.
constexpr auto kTrunks = std::to_array<std::string_view>(
    {"model.", "language_model.", "text_model.", "backbone.", "transformer."});

bool is_unset(const Json& value) {
  return value.is_null() || value == Json(false) || value == "none" || value == Json::array() ||
         value == Json::object();
}

void check_settings(const Json& config) {
  if (!config.is_object() || config["peft_type"] != "LORA") {
    throw StartupError("{}: peft_type is {}, and only LORA is supported", kConfigName,
                       config["peft_type"].dump());
  }
  for (const auto& [name, value] : config.as_object()) {
    const bool changes_base = name == "init_lora_weights" && value.is_string() &&
                              std::ranges::count(kPlainStarts, value.as_string()) == 0;
    if (changes_base || (std::ranges::count(kUnderstood, name) == 0 && !is_unset(value))) {
      throw StartupError("{}: {} is {}, which is not supported", kConfigName, name, value.dump());
    }
  }
}

// A key is a regular expression for the last parts of a module's name.
bool key_matches(const std::string& key, const std::string& module) {
  std::string pattern = key;
  for (size_t at = 0; (at = pattern.find("\\d", at)) != std::string::npos;) {
    pattern.replace(at, 2, "[0-9]");
  }
  regex_t compiled;
  pattern = format("^(.*\\.)?({})$", pattern);
  if (regcomp(&compiled, pattern.c_str(), REG_EXTENDED | REG_NOSUB) != 0) {
    throw StartupError("{}: the pattern {} is not supported", kConfigName, key);
  }
  const bool matches = regexec(&compiled, module.c_str(), 0, nullptr, 0) == 0;
  regfree(&compiled);
  return matches;
}

// The first pattern that matches replaces the general setting.
double setting_for(const Json& config, std::string_view name, std::string_view patterns,
                   const std::string& module) {
  constexpr double kDefault = 8;  // of both the rank and alpha
  const Json* value = config.find(name);
  if (config[patterns].is_object()) {
    const Json::Object& members = config[patterns].as_object();
    const auto found = std::ranges::find_if(
        members, [&](const Json::Member& member) { return key_matches(member.first, module); });
    value = found == members.end() ? value : &found->second;
  }
  if (value != nullptr && !value->is_number()) {
    throw StartupError("{}: {} must be a number, not {}", kConfigName, name, value->kind());
  }
  return value != nullptr ? value->as_number() : kDefault;
}

std::string name_in_model(std::string_view module) {
  std::string_view rest = module;
  while (!rest.starts_with("layers.") && std::ranges::count(kEnds, rest) == 0) {
    const auto* trunk = std::ranges::find_if(
        kTrunks, [&](std::string_view known) { return rest.starts_with(known); });
    if (trunk == kTrunks.end()) {
      throw StartupError("it adapts {}, and only the language model can be adapted", module);
    }
    rest.remove_prefix(trunk->size());
  }
  return usual_module_name(std::string(rest));
}

bool targets_parameter(const Json& config, const std::string& parameter) {
  const Json& targets = config["target_parameters"];
  return targets.is_array() && std::ranges::any_of(targets.as_array(), [&](const Json& target) {
           return target.is_string() && ('.' + parameter).ends_with('.' + target.as_string());
         });
}

// The tensors of stacked experts do not name their parameter. The last one is wrapped outermost.
std::string name_stacked_parameter(const Json& config, std::string module) {
  int depth = 0;
  for (; module.ends_with(kWrapped); ++depth) {
    module.resize(module.size() - kWrapped.size());
  }
  for (const char* parameter : {".down_proj", ".up_proj", ".gate_up_proj"}) {
    if (targets_parameter(config, module + parameter) && depth-- == 0) {
      return module + parameter;
    }
  }
  throw StartupError("it adapts {}, but target_parameters does not name that part of it", module);
}

// PEFT also saves the frozen weights of an embedding or head that it adapts.
bool is_copy_of_base(std::string_view tensor) {
  return std::ranges::any_of(kEnds, [&](std::string_view end) {
    return tensor.ends_with(format(".{}{}.weight", end, kWrapped));
  });
}

WeightSource find_factor(const std::shared_ptr<const File>& file, const StoredTensors& tensors,
                         const std::string& name) {
  const auto found = tensors.find(name);
  if (found == tensors.end()) {
    throw StartupError("tensor {} is missing from {}", name, kWeightsName);
  }
  const StoredTensor& tensor = found->second;
  if (!tensor.dtype || tensor.shape.size() != 2 || tensor.bytes == 0) {
    throw StartupError("tensor {} is {} {}, not a matrix of BF16, F16 or F32", name,
                       tensor.stored_type, format_shape(tensor.shape));
  }
  return {name, *tensor.dtype, tensor.shape,
          [file, start = tensor.offset](int64_t offset, std::span<std::byte> out) {
            file->read(start + offset, out);
          }};
}

// `name` is what the patterns are matched with.
void scale_module(const Json& config, const std::string& name, bool is_stacked,
                  PeftModule& module) {
  const double rank = setting_for(config, "r", "rank_pattern", name);
  const int64_t rows = module.down.rows();
  if (is_stacked && rank >= 1) {
    module.members = std::max(static_cast<int>(static_cast<double>(rows) / rank), 1);
  }
  if (module.rank() != rank || rows % module.members != 0 || module.up.columns() != rows) {
    throw StartupError("{} has factors of {} and {}, but {} gives it rank {}", name,
                       format_shape(module.down.shape), format_shape(module.up.shape), kConfigName,
                       rank);
  }
  const double alpha = setting_for(config, "lora_alpha", "alpha_pattern", name);
  module.scale =
      static_cast<float>(alpha / (is_unset(config["use_rslora"]) ? rank : std::sqrt(rank)));
}

void add_module(const Json& config, const std::string& stem, PeftModule factors,
                PeftAdapter& adapter) {
  std::string module = stem.substr(stem.starts_with(kWrapper) ? kWrapper.size() : 0);
  const bool is_stacked = module.ends_with(".experts") || module.ends_with(kWrapped);
  if (is_stacked) {
    module = name_stacked_parameter(config, module);
  }
  const std::string weight = module + ".weight";  // a router is adapted as a parameter
  scale_module(config, targets_parameter(config, weight) ? weight : module, is_stacked, factors);
  if (!adapter.emplace(name_in_model(module), std::move(factors)).second) {
    throw StartupError("it adapts {} twice", name_in_model(module));
  }
}

}  // namespace

std::string usual_module_name(std::string name) {
  constexpr std::string_view kBlock = ".block_sparse_moe.";
  if (const size_t at = name.find(kBlock); at != std::string::npos) {
    name.replace(at, kBlock.size(), ".mlp.");
  }
  for (const auto& [own, usual] :
       {std::pair(".w1", ".gate_proj"), {".w2", ".down_proj"}, {".w3", ".up_proj"}}) {
    if (name.ends_with(own)) {
      name.replace(name.rfind('.'), std::string::npos, usual);
    }
  }
  return name;
}

PeftAdapter open_peft_adapter(const std::string& path_or_id) {
  const fs::path folder = resolve_model({.path_or_id = path_or_id,
                                         .needs_weights = false,
                                         .more_files = {kConfigName, kWeightsName}});
  const Json config = read_json_file(folder / kConfigName);
  check_settings(config);
  if (std::error_code ignored;
      !exists(folder / kWeightsName, ignored) && exists(folder / "adapter_model.bin", ignored)) {
    throw StartupError("adapter_model.bin is a pickle, which can run code: convert it to {}",
                       kWeightsName);
  }
  const auto file = std::make_shared<const File>(folder / kWeightsName, File::Mode::kRead);
  const StoredTensors tensors = read_safetensors_header(*file);

  PeftAdapter adapter;
  for (const auto& entry : tensors) {
    const std::string& name = entry.first;
    if (is_copy_of_base(name)) {
      continue;
    }
    const auto* ends = std::ranges::find_if(kFactorNames, [&](const FactorNames& each) {
      return name.ends_with(each.down) || name.ends_with(each.up);
    });
    if (ends == kFactorNames.end()) {
      throw StartupError("it holds tensor {}, and only lora_A and lora_B weights are supported",
                         name);
    }
    const std::string stem = name.substr(0, name.size() - ends->down.size());
    PeftModule factors{find_factor(file, tensors, stem + std::string(ends->down)),
                       find_factor(file, tensors, stem + std::string(ends->up))};
    if (name.ends_with(ends->down)) {
      add_module(config, stem, std::move(factors), adapter);
    }
  }
  if (adapter.empty()) {
    throw StartupError("{} holds no tensors", kWeightsName);
  }
  return adapter;
}

}  // namespace sapwood
