// What the kernels of latent attention and its indexer share.
#pragma once

#include "backend/cuda/kernels/heads.cuh"
#include "backend/cuda/kernels/latent.h"
#include "backend/cuda/kernels/launch.cuh"

namespace sapwood::cuda {

template <class T>
__device__ inline T* row_at(const Tensor& tensor, int64_t row) {
  return static_cast<T*>(tensor.data) + row * tensor.stride;
}

// Adds 32 terms to each sum. The operands are 16 bytes, as they lie in memory, of rows g and g + 8
// on the left and of row g on the right.
__device__ inline void multiply_vectors(float (&sums)[4], uint4 upper, uint4 lower, uint4 right) {
  multiply_add(sums, {upper.x, lower.x, upper.y, lower.y}, {right.x, right.y});
  multiply_add(sums, {upper.z, lower.z, upper.w, lower.w}, {right.z, right.w});
}

}  // namespace sapwood::cuda
