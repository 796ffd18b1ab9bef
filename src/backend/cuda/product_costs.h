// Chooses the kernel and the tile for a dense product with quantized weights.
#pragma once

#include "backend/cuda/kernels/tile_product.h"

namespace sapwood::cuda {

enum class TileKernel : uint8_t { kGemv, kPortable, kHopper, kTall, kBytes };

struct ProductPlan {
  TileKernel kernel = TileKernel::kGemv;
  TileWork work;
};

// The most that the sums of a split product take.
int64_t split_sum_bytes(const TiledMatrix& weights, int max_rows);

// Every output is summed in the same order for any number of rows.
ProductPlan plan_ordered_product(const Queue& queue, int rows, bool has_vector_output);

// The fastest.
ProductPlan plan_product(const Queue& queue, const TiledMatrix& weights, int rows,
                         bool has_vector_output);

}  // namespace sapwood::cuda
