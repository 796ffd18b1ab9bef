#include "models/sentence_modules.h"

#include <algorithm>
#include <string_view>

#include "base/error.h"
#include "base/text_file.h"
#include "checkpoint/file.h"

namespace sapwood {
namespace {

namespace fs = std::filesystem;

struct PoolingName {
  std::string_view name;
  std::string_view flag;  // older files have one for each, and join the results in this order
  Pooling kind;
};

constexpr PoolingName kPoolings[] = {
    {"cls", "pooling_mode_cls_token", Pooling::kFirst},
    {"max", "pooling_mode_max_tokens", Pooling::kMax},
    {"mean", "pooling_mode_mean_tokens", Pooling::kMean},
    {"mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", Pooling::kRootMean},
    {"weightedmean", "pooling_mode_weightedmean_tokens", Pooling::kWeightedMean},
    {"lasttoken", "pooling_mode_lasttoken", Pooling::kLast}};

Config read_config(const fs::path& path) {
  return {read_json_file(path), path.string()};
}

Config read_optional_config(const fs::path& path) {
  return exists(path) ? read_config(path) : Config(Json::object(), path.string());
}

// Python's classes are named with their modules, which differ from version to version.
std::string class_name(const std::string& path) {
  return path.substr(path.rfind('.') + 1);
}

Squash squash_named(const std::string& path) {
  const std::string name = class_name(path);
  if (name != "Identity" && name != "Tanh" && name != "Sigmoid") {
    throw StartupError("the activation {} is not supported; Identity, Tanh and Sigmoid are", path);
  }
  return name == "Identity" ? Squash::kNone : name == "Tanh" ? Squash::kTanh : Squash::kSigmoid;
}

std::vector<Pooling> read_poolings(const Config& config) {
  std::vector<Pooling> poolings;
  const std::vector<std::string> names = config.json()["pooling_mode"].is_string()
                                             ? std::vector{config.text("pooling_mode")}
                                             : config.texts("pooling_mode");
  for (const std::string& name : names) {
    const PoolingName* found = std::ranges::find(kPoolings, name, &PoolingName::name);
    if (found == std::end(kPoolings)) {
      throw StartupError("the pooling_mode \"{}\" is not supported", name);
    }
    poolings.push_back(found->kind);
  }
  for (const PoolingName& pooling : kPoolings) {
    if (names.empty() && config.flag(pooling.flag, false)) {
      poolings.push_back(pooling.kind);
    }
  }
  return poolings.empty() ? std::vector{Pooling::kMean} : poolings;
}

HeadLayer read_dense(const fs::path& folder) {
  const Config config = read_config(folder / "config.json");
  if (config.flag("use_residual", false) ||
      config.text("module_input_name", "sentence_embedding") != "sentence_embedding") {
    throw StartupError("{}: only a plain Dense of the sentence embedding is supported",
                       folder.string());
  }
  return {.module = "linear",
          .outputs = config.size("out_features"),
          .bias = config.flag("bias", true),
          .squash = squash_named(config.text("activation_function", "Tanh")),
          .folder = folder};
}

}  // namespace

void read_sentence_modules(const fs::path& folder, Embedder& embedder) {
  embedder.normalizes = !exists(folder / "modules.json");
  if (embedder.normalizes) {
    return;
  }
  const Json modules = read_json_file(folder / "modules.json");
  if (!modules.is_array() || modules.as_array().size() < 2) {
    throw StartupError("modules.json must list a Transformer and a Pooling");
  }
  for (size_t index = 0; index < modules.as_array().size(); ++index) {
    const Config module(modules.as_array()[index], "modules.json");
    const std::string type = class_name(module.text("type"));
    const std::string path = module.text("path", "");
    if (!path.empty() && !stays_inside_folder(path)) {
      throw StartupError("modules.json: the path {} leaves the model's folder", path);
    }
    if (index == 0 && type == "Transformer" && path.empty()) {
      embedder.lowercases =
          read_optional_config(folder / "sentence_bert_config.json").flag("do_lower_case", false);
    } else if (index == 1 && type == "Pooling") {
      embedder.poolings = read_poolings(read_config(folder / path / "config.json"));
    } else if (index > 1 && type == "Dense" && !embedder.normalizes) {
      embedder.head.push_back(read_dense(folder / path));
    } else if (index > 1 && type == "Normalize") {
      embedder.normalizes = true;
    } else {
      throw StartupError(
          "modules.json: {} is not supported in place {}; the order is Transformer, Pooling, any "
          "number of Dense, and Normalize if it is wanted",
          module.text("type"), index);
    }
  }
}

// From the newest place to the oldest.
Squash read_relevance(const Config& config, const fs::path& folder) {
  std::string name = config.text("sbert_ce_default_activation_function", "Identity");
  name = config.section("sentence_transformers").text("activation_fn", name);
  return squash_named(read_optional_config(folder / "config_sentence_transformers.json")
                          .text("activation_fn", name));
}

}  // namespace sapwood
