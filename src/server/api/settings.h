// Reads the settings that all generating routes share. Failures go to the fields that are read.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "server/api/routes.h"

namespace sapwood {

inline constexpr int kUnlimitedTokens = std::numeric_limits<int>::max();
inline constexpr size_t kMaxNameBytes = 1024;  // of a request id or a cache salt

// Sampling and stopping. Whatever `fields` leaves unset keeps its value in `generation`.
void read_settings(const Call& call, Fields& fields, std::string_view seed_name,
                   Generation& generation);

// A limit on new tokens. The engine lowers it further, to what fits.
std::optional<int> read_token_limit(Fields& fields, std::string_view name);

std::string read_cache_salt(Fields& fields);

// Refuses the top-level fields that every API has and Sapwood does not support.
void refuse_extensions(Fields& fields);

}  // namespace sapwood
