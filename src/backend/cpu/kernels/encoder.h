// An encoder's passes over one row: LayerNorm and the nonlinearities.
//
// A call takes a whole row of floats, whose last vector is masked. The norm reads it three times,
// and so goes as fast as the cache; the exponential bounds all nonlinearities but ReLU.
#pragma once

#include <cmath>

#include "backend/cpu/kernels/vector.h"

SAPWOOD_BEGIN_KERNELS

// The variance is taken around the mean, because a row may lie far from zero.
inline void layer_normalize(const LayerNorm& norm, const float* input, int count, float* output) {
  Floats sums = {};
  for (int index = 0; index < count; index += kLanes) {
    sums += load_first(input + index, count - index);
  }
  const float mean = sum_of_lanes(sums) / count;
  Floats squares = {};
  for (int index = 0; index < count; index += kLanes) {
    const int left = count - index;
    const Floats centered = kLaneIndex < left ? load_first(input + index, left) - mean : Floats{};
    squares = fma(centered, centered, squares);
  }
  const float factor = 1 / std::sqrt(sum_of_lanes(squares) / count + norm.epsilon);
  for (int index = 0; index < count; index += kLanes) {
    const int left = count - index;
    const Floats scaled = (load_first(input + index, left) - mean) * factor;
    store_first(
        output + index,
        fma(scaled, load_first(norm.scale + index, left), load_first(norm.bias + index, left)),
        left);
  }
}

// max(x, 0) - |x| * Q(|x|), where Q is the upper tail of the normal distribution. Formula 26.2.17
// of Abramowitz and Stegun gives that within 1e-7.
inline Floats exact_gelu(Floats x) {
  const auto size = Floats(Words(x) & 0x7fffffff);
  const Floats t = 1.0F / fma(size, splat(0.2316419F), splat(1));
  Floats series = splat(1.330274429F);
  SAPWOOD_UNROLL
  for (const float coefficient : {-1.821255978F, 1.781477937F, -0.356563782F, 0.319381530F}) {
    series = fma(series, t, splat(coefficient));
  }
  const Floats density = exp(fma(x * x, splat(-0.5F), splat(-0.918938533F)));
  return max(Floats{}, x) - size * density * (series * t);
}

template <Nonlinearity kKind>
inline Floats nonlinearity(Floats x) {
  if constexpr (kKind == Nonlinearity::kGelu) {
    return exact_gelu(x);
  } else if constexpr (kKind == Nonlinearity::kGeluTanh) {
    return x * sigmoid(gelu_logit(x));
  } else if constexpr (kKind == Nonlinearity::kRelu) {
    return max(x, Floats{});
  } else {
    return x * sigmoid(kKind == Nonlinearity::kQuickGelu ? 1.702F * x : x);
  }
}

template <Nonlinearity kKind>
void apply_to_row(float* values, int count) {
  for (int index = 0; index < count; index += kLanes) {
    const int left = count - index;
    store_first(values + index, nonlinearity<kKind>(load_first(values + index, left)), left);
  }
}

inline void apply_nonlinearity(Nonlinearity kind, float* values, int count) {
  using enum Nonlinearity;
  switch (kind) {
    case kGelu:
      return apply_to_row<kGelu>(values, count);
    case kGeluTanh:
      return apply_to_row<kGeluTanh>(values, count);
    case kQuickGelu:
      return apply_to_row<kQuickGelu>(values, count);
    case kSilu:
      return apply_to_row<kSilu>(values, count);
    case kRelu:
      return apply_to_row<kRelu>(values, count);
  }
}

constexpr EncoderKernels kEncoderKernels = {layer_normalize, apply_nonlinearity};

SAPWOOD_END_KERNELS
