#include "checkpoint/safetensors_folder.h"

#include <array>

#include "base/text_file.h"
#include "checkpoint/file.h"

namespace sapwood {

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
      {".gguf", "is in GGUF format: add /FILE.gguf to the name of the model"},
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

}  // namespace sapwood
