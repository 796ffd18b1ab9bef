// Text files as people save them.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "base/json.h"

namespace sapwood {

// Drops a byte-order mark, turns UTF-16 into UTF-8, and CRLF into LF.
std::string clean_text(std::string_view bytes);

// Throws a StartupError if a file that starts with these bytes only stands in for a large one, as
// in a clone made without Git LFS.
void refuse_lfs_pointer(std::string_view start, std::string_view name);

// Both clean the text, and throw a StartupError that names the file.
std::string read_text_file(const std::filesystem::path& path);
Json read_json_file(const std::filesystem::path& path);

}  // namespace sapwood
