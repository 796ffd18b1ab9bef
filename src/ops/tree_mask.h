// What a token of a draft tree attends to.
//
// A tree is cached as if it were a run of tokens, parents before children. So each token skips some
// of the positions just before its own: those of other branches. What it sees is its path, whose
// tokens are numbered as they would be cached if that path were accepted.
#pragma once

#include <cstdint>

#include "ops/batch.h"

namespace sapwood {

struct TreeMask {
  static constexpr int kReach = 64;  // a token skips nothing further back than this

  static constexpr TreeMask of(const Batch& batch, int token) {
    return {batch.positions[token], batch.skipped != nullptr ? batch.skipped[token] : 0};
  }

  constexpr bool sees(int other) const {
    const int gap = position - 1 - other;
    return gap < 0 ? gap == -1 : gap >= kReach || (skipped >> gap & 1) == 0;
  }

  // The token's own number in its path.
  constexpr int depth() const { return position - count_bits(skipped); }

  // How many tokens of the path, from the first, are cached at their own numbers.
  constexpr int unmoved() const {
    uint64_t since_first_skip = skipped;
    for (int shift = 1; shift < kReach; shift *= 2) {
      since_first_skip |= since_first_skip >> shift;
    }
    return skipped == 0 ? position + 1 : position - count_bits(since_first_skip);
  }

  // Where the path's token with this number is cached.
  constexpr int position_of(int number) const {
    return number < unmoved() ? number : first_visible(depth() - number + 1);
  }

  // The inverse, for a position that is seen.
  constexpr int number_of(int other) const {
    const int gap = position - other;
    return other - (gap < kReach ? count_bits(skipped >> gap) : 0);
  }

  // Where a window starts, which counts only what is seen. A window of 0 is none.
  constexpr int first_visible(int window) const {
    if (window == 0) {
      return 0;
    }
    int reach = window - 1;
    for (int gap = 0; gap < reach && gap < kReach && skipped >> gap != 0; ++gap) {
      reach += static_cast<int>(skipped >> gap & 1);
    }
    return position > reach ? position - reach : 0;
  }

  // nvcc accepts std::popcount in device code, and compiles it to nothing.
  static constexpr int count_bits(uint64_t bits) {
    int count = 0;
    for (; bits != 0; bits &= bits - 1) {
      ++count;
    }
    return count;
  }

  int position = 0;  // in the cache
  uint64_t skipped = 0;
};

}  // namespace sapwood
