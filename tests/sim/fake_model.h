// A model whose whole state is a hash of the tokens so far. Any wrong, stale or missing cache entry
// changes what it says, and what it should say can be worked out with no cache at all.
#pragma once

#include <cstdint>
#include <span>

#include "step/progress.h"
#include "step/request.h"

namespace sapwood::sim {

// Small, so that stop tokens occur and outputs sometimes retrace other prompts.
constexpr int kVocabulary = 24;

// The hash of a prefix; 0 for the empty one.
using Stamp = uint64_t;

Stamp extend(Stamp prefix, TokenId token);
// What penalties know of a sequence is the sum of this over its tokens.
Stamp tally(TokenId token, bool in_prompt);
// Any difference in the tallies or the biases changes the token.
TokenId sample(Stamp prefix, const Sampling& sampling, Stamp tallies,
               std::span<const TokenBias> biases);
// The logprob of a watched token is its id.
TokenScore score(Stamp prefix, TokenId token, int top_count, std::span<const TokenId> watched);

// All that a request yields when it runs alone and to its end.
Progress solo_run(const Request& request);

}  // namespace sapwood::sim
