// Which files of a model folder hold its weights. The loader and the downloader both ask here.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace sapwood {

inline constexpr std::string_view kShardIndexName = "model.safetensors.index.json";
inline constexpr std::string_view kSingleShardName = "model.safetensors";

// The names of the tensors in each shard, by the shard's file name.
using ShardIndex = std::map<std::string, std::vector<std::string>>;

ShardIndex read_shard_index(const std::filesystem::path& path);

// Throws the StartupError for a model whose `file_names` include neither of the two names above.
[[noreturn]] void refuse_missing_weights(std::string_view model,
                                         const std::vector<std::string>& file_names);

}  // namespace sapwood
