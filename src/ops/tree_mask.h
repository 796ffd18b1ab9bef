// What a token of a draft tree attends to.
//
// A tree is cached as if it were a run of tokens, parents before children. So each token skips some
// of the positions just before its own: those of other branches.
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

  int position = 0;  // in the cache
  uint64_t skipped = 0;
};

}  // namespace sapwood
