// One sequence to generate, in tokens. Every API is translated to this.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/id.h"
#include "base/sha256.h"

namespace sapwood {

using RequestId = Id<struct RequestTag, int64_t>;

// Each changes the logits of the tokens that a sequence has had.
struct Penalties {
  float repetition = 1;  // of prompt and output: divides a positive logit, multiplies a negative
  float frequency = 0;   // subtracted once for each time that a token is in the output
  float presence = 0;    // subtracted if it is there at all

  constexpr bool any() const { return repetition != 1 || frequency != 0 || presence != 0; }
};

struct TokenBias {
  static constexpr float kMaxMagnitude = 1e30F;
  // Outweighs any bias. It is finite, so a token that nothing else can replace is still drawn.
  static constexpr float kBan = -4 * kMaxMagnitude;

  TokenId token = 0;
  float bias = 0;
};

// Filters apply in transformers' order: temperature, top-k, top-p, min-p.
struct Sampling {
  float temperature = 1;  // 0: greedy
  int32_t top_k = 0;      // 0: off
  float top_p = 1;
  float min_p = 0;
  uint64_t seed = 0;  // a draw depends on this, the position and the logits, and on nothing else
  Penalties penalties{};
};

// Logprobs are those of the model's own distribution, before anything changes or filters it.
struct LogprobsWanted {
  static constexpr int kMaxTop = 64;
  static constexpr int kMaxWatched = 128;

  bool output = false;
  int top_count = 0;      // alternatives to report with each logprob
  int prompt_start = -1;  // if not negative, prompt tokens after this position are scored
  // Their logprobs are reported with each logprob too.
  std::vector<TokenId> watched{};
};

// Prompt positions whose tokens only stand in for something else, such as an image. A cached page
// that has any of them is shared only between requests with the very same span.
struct ContentSpan {
  int32_t start = 0;
  int32_t length = 0;
  Digest hash{};  // of all that decides what the model computes there
};

struct Request {
  static constexpr int kMaxStopTokens = 2048;  // with those that the model declares
  static constexpr int kMaxBiases = 1024;

  RequestId id;
  std::vector<TokenId> prompt;
  int max_new_tokens = 0;            // 0: prefill only
  std::vector<TokenId> stop_tokens;  // one of these ends the output, and is part of it
  Sampling sampling;
  LogprobsWanted logprobs;
  std::string cache_salt;  // requests share cached prefixes only if their salts are equal

  std::vector<TokenBias> biases{};  // no token twice
  int min_new_tokens = 0;           // stop tokens are banned until the output has this many
  bool masked = false;              // each sample waits for a mask of the tokens that may come next
  int64_t priority = 0;             // higher goes first
  bool wants_states = false;        // the hidden state that each sample comes from

  // With the tokens and the salt, these make up the identity of a cached prefix in every tier.
  std::vector<ContentSpan> content_spans{};  // in order, and not overlapping
  std::string adapter_identity{};            // must follow from the adapter's weights, not its name
};

}  // namespace sapwood
