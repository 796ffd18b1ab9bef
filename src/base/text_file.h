// Text files as people save them.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "base/json.h"

namespace sapwood {

// Drops a byte-order mark, turns UTF-16 into UTF-8, and CRLF into LF.
std::string clean_text(std::string_view bytes);

// Both clean the text, and throw a StartupError that names the file.
std::string read_text_file(const std::filesystem::path& path);
Json read_json_file(const std::filesystem::path& path);

}  // namespace sapwood
