// How a model's name picks one of the GGUF files of a repository on the hub:
// OWNER/NAME/FILE.gguf, or OWNER/NAME:TYPE for the file whose name ends in that type.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace sapwood::gguf {

struct HubName {
  explicit HubName(std::string_view name);

  bool names_file() const { return !file.empty() || !type.empty(); }

  // Throws a StartupError that lists the GGUF files, unless exactly one of them is meant.
  std::string choose_from(const std::vector<std::string>& file_names) const;
  Result<std::filesystem::path> find_in(const std::filesystem::path& snapshot) const;

  std::string repository;
  std::string file;
  std::string type;
};

}  // namespace sapwood::gguf
