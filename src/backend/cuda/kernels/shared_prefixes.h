// Decoding rows that begin with the same pages read them once, together. The flash kernel attends
// to each shared prefix in pieces, and every row merges its partial results with the rest of its
// cache.
#pragma once

#include <cstdint>

#include "backend/cuda/kernels/queue.h"
#include "format/tensor.h"
#include "ops/batch.h"

namespace sapwood::cuda {

// Smaller batches gain too little for one more launch in every layer. Rows beyond the most read
// their prefixes alone.
inline constexpr int kLeastSharingRows = 16;
inline constexpr int kMostSharingRows = 1024;
inline constexpr int kSparePartials = 512;  // for prefixes that are cut into several pieces

// What a row leaves to others: its first `tokens` positions, if any.
struct alignas(16) RowPrefix {
  int32_t tokens = 0;
  int32_t pieces = 0;
  int32_t first_partial = 0;
  int32_t partial_stride = 0;  // from one piece to the next
};

// One piece of a prefix, for as many of its rows as fill a tile of queries.
struct PrefixTile {
  int32_t first_member;
  int32_t members;
  int32_t first_partial;
  int32_t slot;  // whose page table to read
  int32_t first_key;
  int32_t end_key;
};

struct PrefixPlan {
  RowPrefix rows[kMostSharingRows];
  int32_t members[kMostSharingRows];  // rows, those of a prefix side by side
  PrefixTile tiles[kMostSharingRows + kSparePartials];
  int32_t tile_count;
};

struct SharedPrefixes {
  const PrefixPlan* plan = nullptr;  // null: nothing is shared
  Tensor partials;                   // bfloat16 [partials, query_heads * head_size]
  Tensor log_totals;                 // float32 [partials, query_heads]
};

// All that a plan depends on besides the step, so that the layers which agree in it need only one.
struct PrefixLayout {
  int group = 0;  // of pages
  int page_shift = 0;
  int tile_rows = 0;

  bool operator==(const PrefixLayout&) const = default;
};

void plan_prefixes(const Queue& queue, const Batch& batch, const PrefixLayout& layout,
                   PrefixPlan* plan);

}  // namespace sapwood::cuda
