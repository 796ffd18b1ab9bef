// The memory in which a layer of experts works, whatever the format of its weights.
#pragma once

#include "backend/cuda/context.h"
#include "backend/cuda/kernels/moe.h"

namespace sapwood::cuda {

class ExpertScratch {
 public:
  ExpertScratch(Context& context, const ExpertsSpec& spec, int least_tile_rows)
      : held_(spec.held()),
        slots_(spec.slots),
        width_(spec.width()),
        inner_width_(spec.inner_width()),
        outer_rows_(context.scratch["experts' outer rows"]),
        inner_rows_(context.scratch["experts' inner rows"]),
        pair_rows_(context.scratch["experts' sorted pairs"]),
        row_tiles_(context.scratch["experts' row tiles"]) {
    const SortedPairs most{
        .pairs = spec.max_tokens * slots_, .held = held_, .tile_rows = least_tile_rows};
    outer_rows_.require(int64_t{2} * most.pairs * width_);
    inner_rows_.require(int64_t{2} * most.pairs * inner_width_);
    pair_rows_.require((1 + most.pairs) * sizeof(int32_t));
    row_tiles_.require(most.max_tiles() * sizeof(RowTile));
  }

  // Both have a row for each pair. The outer ones hold the input on the way up, and the output on
  // the way down.
  Tensor outer_rows(int tokens) const {
    return Tensor::dense(outer_rows_.data(), DType::kBF16, tokens * slots_, width_);
  }
  Tensor inner_rows(int tokens) const {
    return Tensor::dense(inner_rows_.data(), DType::kBF16, tokens * slots_, inner_width_);
  }

  // For an input that is not bfloat16.
  Scratch& outer_memory() const { return outer_rows_; }

  // For `sort_pairs` to fill.
  SortedPairs sorted_pairs(int tokens, int tile_rows) const {
    return {.rows = pair_rows_.data<int32_t>() + 1,
            .tiles = row_tiles_.data<RowTile>(),
            .tile_count = pair_rows_.data<int32_t>(),
            .pairs = tokens * slots_,
            .held = held_,
            .tile_rows = tile_rows};
  }

 private:
  HeldExperts held_;
  int slots_;
  int width_;
  int inner_width_;
  Scratch& outer_rows_;
  Scratch& inner_rows_;
  Scratch& pair_rows_;  // after the count of tiles
  Scratch& row_tiles_;
};

}  // namespace sapwood::cuda
