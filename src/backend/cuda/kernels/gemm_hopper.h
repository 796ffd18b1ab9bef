// Large gated products on Hopper. The gate runs in the epilogue, which saves writing and reading
// both halves; a plain product has nothing to gain, and is faster in cuBLASLt.
#pragma once

#include "backend/cuda/kernels/product.h"
#include "backend/cuda/kernels/queue.h"

namespace sapwood::cuda {

// Whether the kernel can run the product, and fills the GPU well enough to beat cuBLASLt.
bool hopper_gemm_wins(const Queue& queue, const Product& product);

// The input is bfloat16, and any norm has been applied.
void hopper_gemm(const Queue& queue, const Product& product);

}  // namespace sapwood::cuda
