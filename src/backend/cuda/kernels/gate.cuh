// Activations. Gated matrices are stored with gate and up rows alternating, so that both halves of
// an output land in one thread.
#pragma once

#include "backend/cuda/kernels/primitives.cuh"
#include "ops/linear.h"
#include "ops/moe.h"

namespace sapwood::cuda {

__device__ inline float logistic(float x) {
  return __fdividef(1, 1 + __expf(-x));
}

// GELU with tanh is x * sigmoid((linear + cubic * x^2) * x), since (1 + tanh(y)) / 2 = sigmoid(2y).
inline constexpr float kGeluLinear = 1.5957691216F;
inline constexpr float kGeluCubic = 0.0713548163F;

__device__ inline float apply_gate(Gate kind, float gate, float up) {
  const float logit = kind == Gate::kSilu ? gate : gate * (kGeluLinear + kGeluCubic * gate * gate);
  return __fdividef(gate, 1 + fast_exp2(-kLog2E * logit)) * up;
}

__device__ inline float swiglu(const Activation& activation, float gate, float up) {
  gate = fminf(gate, activation.limit);
  up = fminf(fmaxf(up, -activation.limit), activation.limit) + activation.up_offset;
  return __fdividef(gate, 1 + fast_exp2(-kLog2E * activation.slope * gate)) * up;
}

__device__ inline float relu2(float up) {
  return up < 0 ? 0 : up * up;
}

__device__ inline uint32_t swiglu_pair(const Activation& activation, float2 gate, float2 up) {
  return pack_pair(swiglu(activation, gate.x, up.x), swiglu(activation, gate.y, up.y));
}

// Both give four outputs in bfloat16.
__device__ inline uint2 swiglu_four(const Activation& activation, float4 gate, float4 up) {
  return {swiglu_pair(activation, {gate.x, gate.y}, {up.x, up.y}),
          swiglu_pair(activation, {gate.z, gate.w}, {up.z, up.w})};
}

__device__ inline uint2 relu2_four(float4 up) {
  return pack_four({relu2(up.x), relu2(up.y), relu2(up.z), relu2(up.w)});
}

}  // namespace sapwood::cuda
