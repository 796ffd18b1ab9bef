// Checks a downloaded file against the hash that the hub gives as its ETag.
#pragma once

#include <string_view>

#include "checkpoint/file.h"

namespace sapwood::hub {

// A large file's ETag is its SHA-256, and a small one's is its Git blob id. Some mirrors make up
// ETags of another length, which say nothing about the content and so match any.
bool matches_etag(const File& file, std::string_view etag);

}  // namespace sapwood::hub
