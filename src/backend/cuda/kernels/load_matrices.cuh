// Reads operands of the warp-wide matrix instruction from shared memory.
#pragma once

#include "backend/cuda/kernels/primitives.cuh"

namespace sapwood::cuda {

// Four 8 x 8 matrices; lanes 8i to 8i + 7 give the rows of matrix i.
template <bool kTransposed>
__device__ uint4 load_matrices(uint32_t row_address) {
  uint4 matrices;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices.x), "=r"(matrices.y), "=r"(matrices.z), "=r"(matrices.w)
                 : "r"(row_address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices.x), "=r"(matrices.y), "=r"(matrices.z), "=r"(matrices.w)
                 : "r"(row_address)
                 : "memory");
  }
  return matrices;
}

template <bool kTransposed>
__device__ uint4 load_matrices(const Bf16* row) {
  return load_matrices<kTransposed>(shared_address(row));
}

}  // namespace sapwood::cuda
