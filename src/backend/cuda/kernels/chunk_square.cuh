// The sums of a product whose two sides are each as long as a chunk.
#pragma once

#include "backend/cuda/kernels/primitives.cuh"
#include "backend/cuda/kernels/recurrence.h"

namespace sapwood::cuda {

static_assert(kChunkTokens == 16);
inline constexpr int kHalfChunk = kChunkTokens / 2;

// A 16 by 16 matrix of sums, as two results of `multiply_add` side by side.
struct Square {
  // Entry `index` lies in this row and column.
  __device__ static int row(int index) { return lane_index() / 4 + index / 2 % 2 * kHalfChunk; }
  __device__ static int column(int index) {
    return lane_index() % 4 * 2 + index % 2 + index / 4 * kHalfChunk;
  }

  __device__ float& operator[](int index) { return halves[index / 4][index % 4]; }

  // As a left operand.
  __device__ uint4 pack() const {
    return {pack_pair(halves[0][0], halves[0][1]), pack_pair(halves[0][2], halves[0][3]),
            pack_pair(halves[1][0], halves[1][1]), pack_pair(halves[1][2], halves[1][3])};
  }

  __device__ void add_product(uint4 left, uint4 right) {
    multiply_add(halves[0], left, {right.x, right.y});
    multiply_add(halves[1], left, {right.z, right.w});
  }

  __device__ void scale_columns(const float* factors) {
#pragma unroll
    for (int index = 0; index < 8; index += 2) {
      const float2 pair = vector_at<float2>(factors + column(index));
      (*this)[index] *= pair.x;
      (*this)[index + 1] *= pair.y;
    }
  }

  float halves[2][4] = {};
};

}  // namespace sapwood::cuda
