// What the kernels of a mixture of experts share: the way from sums to outputs.
#pragma once

#include "backend/cuda/kernels/gate.cuh"
#include "backend/cuda/kernels/moe.h"
#include "backend/cuda/kernels/primitives.cuh"
#include "backend/cuda/kernels/tile_order.cuh"

namespace sapwood::cuda {

// The output tile that a block works on. Its weight rows come in two halves: with a gate, the gates
// and the up rows of the same outputs; without, the first and the second half of its outputs.
struct OutputTile : RowTile {
  int first_column;

  __device__ int weight_row(const GroupedProduct& product, TileSize size, int half) const {
    return expert * product.expert_rows() + first_column +
           half * (product.gated() ? product.outputs : size.weight_rows / 2);
  }
};

__device__ inline OutputTile find_tile(const GroupedProduct& product, TileSize size, int row_tiles,
                                       int item) {
  const auto [row_tile, column_tile] =
      place_in_strips(item, row_tiles, ceil_div(product.outputs, size.outputs(product)), 8);
  return {product.sorted.tiles[row_tile], column_tile * size.outputs(product)};
}

// Adds the bias to the sums of `multiply_add` whose first weight row is `weight_row`.
__device__ inline void add_bias(float (&sums)[4], const GroupedProduct& product, int weight_row) {
  if (const int row = weight_row + lane_index() % 4 * 2; row < product.weights.rows) {
    const float2 bias = __ldg(&vector_at<float2>(product.bias + row));
    sums[0] += bias.x;
    sums[1] += bias.y;
    sums[2] += bias.x;
    sums[3] += bias.y;
  }
}

// Both give two neighboring outputs of row 0 or 1 of those that a lane has sums for.
__device__ inline uint32_t gated_outputs(const GroupedProduct& product, const float (&gate)[4],
                                         const float (&up)[4], int row) {
  return swiglu_pair(product.activation, {gate[2 * row], gate[2 * row + 1]},
                     {up[2 * row], up[2 * row + 1]});
}

__device__ inline uint32_t ungated_outputs(const GroupedProduct& product, const float (&sums)[4],
                                           int row) {
  const float low = sums[2 * row];
  const float high = sums[2 * row + 1];
  return product.activates ? pack_pair(relu2(low), relu2(high)) : pack_pair(low, high);
}

template <class Vector>
__device__ inline void store_outputs(const GroupedProduct& product, const OutputTile& tile, int row,
                                     int column, Vector values) {
  if (row < tile.rows && tile.first_column + column < product.outputs) {
    Bf16* start =
        static_cast<Bf16*>(product.output.data) + (tile.first_row + row) * product.output.stride;
    vector_at<Vector>(start + tile.first_column + column) = values;
  }
}

}  // namespace sapwood::cuda
