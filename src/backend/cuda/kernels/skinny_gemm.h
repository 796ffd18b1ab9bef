// A product of a few dozen bfloat16 rows, with its bias or gate and its residual sum.
#pragma once

#include "backend/cuda/kernels/product.h"
#include "backend/cuda/kernels/queue.h"

namespace sapwood::cuda {

inline constexpr int kMaxSkinnyRows = 32;

// The product's norm, if it has one, has been applied.
void skinny_gemm(const Queue& queue, const Product& product);

}  // namespace sapwood::cuda
