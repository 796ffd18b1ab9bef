// The norm of a row of activations, by a block of kNormThreads. Kernels that must agree to the bit
// all take it from here.
#pragma once

#include <initializer_list>

#include "backend/cuda/kernels/primitives.cuh"
#include "ops/norm.h"

namespace sapwood::cuda {

inline constexpr int kNormThreads = 256;

// Written out, since a compiler may fuse a sum of products in another way wherever it meets one.
__device__ inline float add_squares(float sum, float4 values) {
  for (const float value : {values.x, values.y, values.z, values.w}) {
    sum = fmaf(value, value, sum);
  }
  return sum;
}

// A thread keeps its first columns in registers, and reads any others twice. Making one reads only
// the scale, so it need not wait for the kernel ahead.
class RowNorm {
 public:
  __device__ RowNorm(const Norm& norm, int columns) : norm_(norm), columns_(norm ? columns : 0) {
    load_held(norm.scale, scales_);
  }

  // Calls store(column, four normalized values). Every thread of the block must take part.
  template <class Store>
  __device__ void apply(const float* row, Store store) const {
    float4 held[kHeld];
    load_held(row, held);
    float squares = 0;
#pragma unroll
    for (const float4 values : held) {
      squares = add_squares(squares, values);
    }
#pragma unroll 4
    for (int column = column_of(kHeld); column < columns_; column += 4 * kNormThreads) {
      squares = add_squares(squares, vector_at<float4>(row + column));
    }
    const float factor = rsqrtf(block_reduce(squares, Sum{}) / columns_ + norm_.epsilon);
#pragma unroll
    for (int index = 0; index < kHeld; ++index) {
      if (column_of(index) < columns_) {
        store(column_of(index), held[index] * factor * scales_[index]);
      }
    }
#pragma unroll 4
    for (int column = column_of(kHeld); column < columns_; column += 4 * kNormThreads) {
      const float4 scale = __ldg(&vector_at<float4>(norm_.scale + column));
      store(column, vector_at<float4>(row + column) * factor * scale);
    }
  }

 private:
  static constexpr int kHeld = 4;

  __device__ static int column_of(int index) { return 4 * (index * kNormThreads + threadIdx.x); }

  __device__ void load_held(const float* row, float4 (&held)[kHeld]) const {
#pragma unroll
    for (int index = 0; index < kHeld; ++index) {
      const int column = column_of(index);
      held[index] = column < columns_ ? vector_at<float4>(row + column) : float4{};
    }
  }

  Norm norm_;
  int columns_;
  float4 scales_[kHeld];
};

}  // namespace sapwood::cuda
