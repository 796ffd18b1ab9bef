// Gets the bytes that a client's URL names, within the rules that the operator has set.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "media/address.h"

namespace sapwood::media {

struct SourceRules {
  std::vector<Network> allowed_networks;  // besides the public internet
  std::filesystem::path allowed_folder;   // canonical; empty: no file may be read
  size_t max_bytes = 0;
  double timeout_seconds = 0;  // of a whole download, with its redirects
};

// Whether reading it may wait for a network.
bool is_remote(std::string_view url);

// Takes an http(s), data or file URL, an absolute path, or bare base64. A download ends early once
// `is_wanted` is false.
Result<std::string> read_source(std::string_view url, const SourceRules& rules,
                                const std::function<bool()>& is_wanted);

}  // namespace sapwood::media
