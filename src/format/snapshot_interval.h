// The positions at which every sequence's recurrent state is worth keeping.
#pragma once

#include <algorithm>

#include "base/arithmetic.h"
#include "format/cache_layout.h"

namespace sapwood {

// They are the multiples of this, or none if it is 0. A hit needs every group's state at the same
// position, so all follow the shortest interval. A row that speculates never advances across one:
// it stops there, so that the scheduler can copy its state.
inline int snapshot_interval(const CacheLayout& layout) {
  int shortest = 0;
  for (const CacheGroup& group : layout.groups) {
    if (group.retention.kind == Retention::Kind::kSnapshot) {
      const int interval = round_up(group.retention.tokens, layout.page_tokens);
      shortest = shortest > 0 ? std::min(shortest, interval) : interval;
    }
  }
  return shortest;
}

}  // namespace sapwood
