#include "checkpoint/safetensors_folder.h"

#include <array>

#include "base/text_file.h"
#include "checkpoint/config.h"
#include "checkpoint/file.h"

namespace sapwood {
namespace {

[[noreturn]] void refuse_scheme(std::string_view origin, std::string_view scheme) {
  throw StartupError(
      "the checkpoint is quantized ({}: {}), and only bfloat16, float16 and float32 weights are "
      "supported",
      origin, scheme);
}

}  // namespace

ShardIndex read_shard_index(const std::filesystem::path& path) {
  const Json file = read_json_file(path);
  if (!file["weight_map"].is_object()) {
    throw StartupError("{} has no weight_map", path.string());
  }
  ShardIndex index;
  for (const auto& [tensor, shard] : file["weight_map"].as_object()) {
    if (!shard.is_string() || !stays_inside_folder(shard.as_string())) {
      throw StartupError("{} places tensor {} in {}, which is not a file of the model's folder",
                         path.string(), tensor, shard.dump());
    }
    index[shard.as_string()].push_back(tensor);
  }
  return index;
}

void refuse_missing_weights(std::string_view model, const std::vector<std::string>& file_names) {
  constexpr std::string_view kPickle = "is a pickle, which can run code: convert it to safetensors";
  constexpr std::array<std::pair<std::string_view, std::string_view>, 5> kOtherWeights{{
      {".safetensors", "is read only if that index lists it"},
      {".gguf", "is in GGUF format, which is not supported"},
      {".pth", kPickle},
      {".pt", kPickle},
      {".bin", kPickle},
  }};
  const std::string lack =
      format("{} has neither {} nor {}", model, kSingleShardName, kShardIndexName);
  for (const auto& [suffix, problem] : kOtherWeights) {
    for (const std::string& name : file_names) {
      if (name.ends_with(suffix) && name != "training_args.bin") {
        throw StartupError("{}; {} {}", lack, name, problem);
      }
    }
  }
  throw StartupError("{}; --load-format dummy runs it on random weights", lack);
}

void refuse_quantized_weights(const std::filesystem::path& folder) {
  if (const auto path = folder / "hf_quant_config.json"; exists(path)) {
    const Config settings(read_json_file(path), path.filename());
    refuse_scheme("hf_quant_config.json",
                  settings.section("quantization").text("quant_algo", "modelopt"));
  }
  if (!exists(folder / "config.json")) {
    return;
  }
  const Config config = Config::read(folder);
  for (const std::string_view key : {"quantization_config", "compression_config"}) {
    if (config.has(key)) {
      refuse_scheme(key, config.section(key).text("quant_method", "no method named"));
    }
  }
}

}  // namespace sapwood
