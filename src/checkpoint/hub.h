// Finds a model on disk, or brings it into the standard Hugging Face cache.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace sapwood {

struct ModelLocator {
  std::string path_or_id;
  std::string revision;  // empty: main
  bool needs_weights = true;
  // If weights must be downloaded, this first gets the folder with all other files. What it throws
  // ends the download, and leaves any older copy in use.
  std::function<void(const std::filesystem::path&)> check_before_weights;
  std::vector<std::string> more_files{};  // to fetch beside those that describe a model
};

// Returns the folder with the model's files, or its one GGUF file, which is always fetched whole.
// Downloads show their progress on standard error.
std::filesystem::path resolve_model(const ModelLocator& locator);

}  // namespace sapwood
