// Lets the decoding kernel attend for a token of a draft tree.
#pragma once

#include "backend/cpu/kernels.h"
#include "ops/tree_mask.h"

namespace sapwood::cpu {

// Points the task at just the positions that its token sees, as a cache whose pages hold one each.
// `table` has room for a context.
inline void mask_tree(const TreeMask& mask, int32_t* table, AttentionTask& task) {
  CachedHead& cache = task.cache;
  int count = 0;
  for (int position = mask.first_visible(task.spec.window); position <= mask.position; ++position) {
    if (mask.sees(position)) {
      table[count++] = static_cast<int32_t>(cache.offset(cache.keys, position) / cache.head_bytes);
    }
  }
  cache.keys.page_bytes = cache.values.page_bytes = cache.head_bytes;
  cache.pages = table;
  cache.page_shift = 0;
  cache.head = 0;
  task.query_position = count - 1;
  task.begin = 0;
  task.end = count;
}

}  // namespace sapwood::cpu
