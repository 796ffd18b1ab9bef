// How a sum becomes an output of a Product.
#pragma once

#include "backend/cuda/kernels/gate.cuh"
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

// From the sums of an even weight row and the next.
__device__ inline void store_pair(const Product& product, int row, int column, float2 sums) {
  if (product.gate != Gate::kNone) {
    store_output(product, row, column / 2, apply_gate(product.gate, sums.x, sums.y));
    return;
  }
#pragma unroll
  for (int index = 0; index < 2; ++index) {
    if (column + index < product.weights.rows) {
      const float bias = product.bias != nullptr ? product.bias[column + index] : 0;
      store_output(product, row, column + index, (index == 0 ? sums.x : sums.y) + bias);
    }
  }
}

}  // namespace sapwood::cuda
