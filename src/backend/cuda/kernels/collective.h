// The kernels behind the links between ranks. Their tensors may lie on any GPU that is in reach.
#pragma once

#include <cstdint>
#include <span>

#include "backend/cuda/kernels/queue.h"
#include "format/tensor.h"

namespace sapwood::cuda {

struct TensorCopy {
  Tensor source;
  Tensor target;                    // of the same shape
  const int32_t* filled = nullptr;  // if set, only so many rows are copied, and at least one
};

void copy_tensors(const Queue& queue, std::span<const TensorCopy> copies);

// Adds the terms in their order, to zero or, if `accumulate`, to `output`. All are float32.
void sum_tensors(const Queue& queue, std::span<const Tensor> terms, Tensor output, bool accumulate);

}  // namespace sapwood::cuda
