// Lets the decoding kernel attend for a token of a draft tree.
#pragma once

#include <algorithm>

#include "backend/cpu/kernels.h"
#include "ops/tree_mask.h"

namespace sapwood::cpu {

// Points the task at just the positions of the stripe that its token sees, as a cache whose pages
// hold one each. In a whole cache they keep their numbers in the path, which dual chunks go by.
// `table` has room for a context.
inline void mask_tree(const TreeMask& path, int window, Stripe stripe, int32_t* table,
                      AttentionTask& task) {
  CachedHead& cache = task.cache;
  task.begin = task.end = window > 0 ? std::max(path.depth() + 1 - window, 0) : 0;
  for (int number = task.begin; number <= path.depth(); ++number) {
    if (const int position = path.position_of(number); stripe.holds(position)) {
      const int64_t offset = cache.offset(cache.keys, stripe.before(position));
      table[task.end++] = static_cast<int32_t>(offset / cache.head_bytes);
    }
  }
  cache.keys.page_bytes = cache.values.page_bytes = cache.head_bytes;
  cache.pages = table;
  cache.page_shift = 0;
  cache.head = 0;
  task.query_position = task.end - 1;
}

}  // namespace sapwood::cpu
