// How well drafts have done, for one request or for many.
#pragma once

#include <algorithm>
#include <cstdint>

namespace sapwood {

struct Acceptance {
  Acceptance& operator+=(const Acceptance& more) {
    steps += more.steps;
    drafted_tokens += more.drafted_tokens;
    accepted_tokens += more.accepted_tokens;
    return *this;
  }

  // Keeps the counts to those of the last thousand steps or so.
  void fade() {
    if (steps > 1024) {
      *this = {steps / 2, drafted_tokens / 2, accepted_tokens / 2};
    }
  }

  double tokens_per_step() const {
    return static_cast<double>(steps + accepted_tokens) / std::max<int64_t>(steps, 1);
  }
  double rate() const {
    return static_cast<double>(accepted_tokens) / std::max<int64_t>(drafted_tokens, 1);
  }

  int64_t steps = 0;  // that gave tokens after the first, whether they had drafts or not
  int64_t drafted_tokens = 0;
  int64_t accepted_tokens = 0;  // a step gives one more token than it accepts
};

}  // namespace sapwood
