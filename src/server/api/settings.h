// Reads the settings that all generating routes share. Failures go to the fields that are read.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "server/api/routes.h"

namespace sapwood {

inline constexpr int kUnlimitedTokens = std::numeric_limits<int>::max();
inline constexpr size_t kMaxNameBytes = 1024;  // of a request id or a cache salt
inline constexpr size_t kMaxPathBytes = 4096;

// Sampling, stopping and the constraint. Whatever `fields` leaves unset keeps its value in
// `generation`.
void read_settings(const Call& call, Fields& fields, std::string_view seed_name,
                   Generation& generation);

// OpenAI's `response_format`. A request may have one constraint only.
void read_response_format(Fields& fields, Constraint& constraint);

// The fields beside the settings: cache_salt, extra_key, priority and return_hidden_states.
void read_request_fields(Fields& fields, Request& request);

// routed_dp_rank, or its older name data_parallel_rank.
void read_replica(Call& call, Fields& fields, Generation& generation);

// Settings are copied for each prompt, so a large constraint cannot go with very many of those.
void check_copies(Fields& fields, const Generation& generation, size_t prompts);

// A limit on new tokens. The engine lowers it further, to what fits.
std::optional<int> read_token_limit(Fields& fields, std::string_view name);

// The `rid`, or else a random one.
std::string read_job_id(Fields& fields, std::string_view random_prefix);

// Refuses the top-level fields that every API has and Sapwood does not support.
void refuse_extensions(Fields& fields);

}  // namespace sapwood
