// How a sum becomes an output of a Product.
#pragma once

#include "backend/cuda/kernels/primitives.cuh"
#include "backend/cuda/kernels/product.h"

namespace sapwood::cuda {

// A thread is an output's only writer; the atomic merely spares the round trip of a load.
__device__ inline void store_output(const Product& product, int row, int column, float value) {
  if (product.output.dtype == DType::kBF16) {
    row_of<Bf16>(product.output, row)[column] = __float2bfloat16(value);
  } else if (product.accumulate) {
    atomicAdd(row_of<float>(product.output, row) + column, value);
  } else {
    row_of<float>(product.output, row)[column] = value;
  }
}

}  // namespace sapwood::cuda
