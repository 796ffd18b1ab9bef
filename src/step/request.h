// One sequence to generate, in tokens. Every API is translated to this.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/id.h"

namespace sapwood {

using RequestId = Id<struct RequestTag, int64_t>;

// Filters apply in transformers' order: temperature, top-k, top-p, min-p.
struct Sampling {
  float temperature = 1;  // 0: greedy
  int32_t top_k = 0;      // 0: off
  float top_p = 1;
  float min_p = 0;
  uint64_t seed = 0;  // a draw depends on this, the position and the logits, and on nothing else
};

// Logprobs are those of the model's own distribution, before temperature and filters.
struct LogprobsWanted {
  static constexpr int kMaxTop = 64;

  bool output = false;
  int top_count = 0;      // alternatives to report with each logprob
  int prompt_start = -1;  // if not negative, prompt tokens after this position are scored
};

struct Request {
  RequestId id;
  std::vector<TokenId> prompt;
  int max_new_tokens = 0;            // 0: prefill only
  std::vector<TokenId> stop_tokens;  // one of these ends the output, and is part of it
  Sampling sampling;
  LogprobsWanted logprobs;
  std::string cache_salt;  // requests share cached prefixes only if their salts are equal
};

}  // namespace sapwood
