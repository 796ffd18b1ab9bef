// Gated activations. Gated matrices are stored with gate and up rows alternating, so that both
// halves of an output land in one thread.
#pragma once

#include "backend/cuda/kernels/primitives.cuh"
#include "ops/linear.h"

namespace sapwood::cuda {

// Both gates are x * sigmoid(f(x)), since (1 + tanh(y)) / 2 = sigmoid(2y).
__device__ inline float apply_gate(Gate kind, float gate, float up) {
  const float logit =
      kind == Gate::kSilu ? gate : gate * (1.5957691216F + 0.0713548163F * gate * gate);
  return __fdividef(gate, 1 + fast_exp2(-kLog2E * logit)) * up;
}

}  // namespace sapwood::cuda
