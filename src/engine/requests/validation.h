// Checks a generation before it is queued, so that nothing after the queue can fail.
#pragma once

#include <span>

#include "base/error.h"
#include "engine/engine.h"
#include "engine/requests/generation.h"

namespace sapwood {

inline constexpr int kMaxStopStrings = 32;
inline constexpr int kMaxStopStringBytes = 4096;
inline constexpr int kMaxStopTokens = 1024;
inline constexpr int kMaxCacheSaltBytes = 4096;
inline constexpr int64_t kMaxPriority = int64_t{1} << 53;  // in magnitude

Status check_sampling(const Sampling& sampling);

Status check_generation(const Generation& generation, const ModelInfo& model, bool has_tokenizer);

// Brings a checked generation into the form that the scheduler and the kernels expect: with the
// model's EOS tokens, a token limit that fits, and one way to say "greedy" or "off".
void normalize_generation(Generation& generation, const ModelInfo& model,
                          std::span<const TokenId> eos_tokens);

}  // namespace sapwood
