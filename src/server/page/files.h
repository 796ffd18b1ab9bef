// The other files of this folder, which CMake copies into the binary.
#pragma once

#include <span>
#include <string_view>

namespace sapwood {

struct PageFile {
  std::string_view name;
  std::string_view text;
};

std::span<const PageFile> page_files();

}  // namespace sapwood
