// Reading and ranking logits, for the sampling and scoring kernels.
#pragma once

#include "backend/cuda/kernels/primitives.cuh"
#include "format/tensor.h"

namespace sapwood::cuda {

// Unsigned integers in the order of the floats that they stand for. The sum makes -0 equal to 0.
__device__ inline uint32_t ordered_bits(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0F);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

__device__ inline float from_ordered_bits(uint32_t bits) {
  return __uint_as_float(bits >> 31 ? bits & 0x7fffffff : ~bits);
}

// A token with its value, ordered by the value and then by the lower id. Never zero.
using Rank = unsigned long long;

__device__ inline Rank rank_of(float value, int token) {
  return static_cast<Rank>(ordered_bits(value)) << 32 | ~static_cast<uint32_t>(token);
}

__device__ inline int ranked_token(Rank rank) {
  return static_cast<int>(~static_cast<uint32_t>(rank));
}

__device__ inline float ranked_value(Rank rank) {
  return from_ordered_bits(rank >> 32);
}

struct Values {
  const float* data;
  int count;

  __device__ static Values row(const Tensor& logits, int index) {
    return {static_cast<const float*>(logits.data) + index * logits.stride, logits.columns};
  }

  // NaN reads as the least of values.
  __device__ float operator[](int index) const { return fmaxf(data[index], -INFINITY); }

  // Calls visit(value, index) for indices first, first + step, ..., with several loads in flight.
  template <class Visit>
  __device__ void for_each(int first, int step, Visit visit) const {
    constexpr int kInFlight = 16;
    for (; first < count; first += kInFlight * step) {
      float values[kInFlight];
#pragma unroll
      for (int turn = 0; turn < kInFlight; ++turn) {
        values[turn] = (*this)[min(first + turn * step, count - 1)];
      }
#pragma unroll
      for (int turn = 0; turn < kInFlight; ++turn) {
        if (first + turn * step < count) {
          visit(values[turn], first + turn * step);
        }
      }
    }
  }

  // The same, over this thread's share of a block's work.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
    for_each(threadIdx.x, blockDim.x, visit);
  }
};

}  // namespace sapwood::cuda
