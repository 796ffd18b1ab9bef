// What the matrix-product kernels are given.
#pragma once

#include "ops/linear.h"

namespace sapwood::cuda {

struct Product : LinearArguments {
  Tensor weights;  // bfloat16 [rows, inputs]; with a gate, its rows alternate with the up rows
  const float* bias = nullptr;
  Gate gate = Gate::kNone;
};

}  // namespace sapwood::cuda
