// Passes over one row of floats: norms, and what sampling needs from logits.
//
// A call takes a whole row, whose last vector is masked. Norms and `largest` go as fast as the row
// can be read; the exponential bounds `soft_cap` and `mass`.
#pragma once

#include <algorithm>
#include <cmath>

#include "backend/cpu/kernels/vector.h"

SAPWOOD_BEGIN_KERNELS

inline float inverse_rms(const float* values, int count, float epsilon) {
  Floats squares = {};
  for (int index = 0; index < count; index += kLanes) {
    const Floats vector = load_first(values + index, count - index);
    squares = fma(vector, vector, squares);
  }
  return 1 / std::sqrt(sum_of_lanes(squares) / count + epsilon);
}

inline void normalize(const Norm& norm, const float* input, int count, float* output,
                      bool accumulate) {
  const float factor = inverse_rms(input, count, norm.epsilon);
  for (int index = 0; index < count; index += kLanes) {
    const int left = count - index;
    const Floats earlier = accumulate ? load_first(output + index, left) : Floats{};
    const Floats scaled = load_first(input + index, left) * factor;
    store_first(output + index, fma(scaled, load_first(norm.scale + index, left), earlier), left);
  }
}

inline void soft_cap(float* values, int count, float cap) {
  for (int index = 0; index < count; index += kLanes) {
    const int left = count - index;
    store_first(values + index, capped(load_first(values + index, left), cap), left);
  }
}

inline Floats load_logits(const float* values, int count) {
  return kLaneIndex < count ? load_first(values, count) : splat(-kInfinity);
}

inline float largest(const float* values, int count) {
  Floats top = splat(-kInfinity);
  for (int index = 0; index < count; index += kLanes) {
    top = max(top, load_logits(values + index, count - index));
  }
  return largest_lane(top);
}

inline double mass(const float* values, int count, float floor, float top, float scale) {
  constexpr int kRun = 512;  // a longer sum in float32 would drop the long tail
  double total = 0;
  for (int start = 0; start < count; start += kRun) {
    Floats sums = {};
    for (int index = start; index < std::min(count, start + kRun); index += kLanes) {
      const Floats logits = load_logits(values + index, count - index);
      sums += logits >= floor ? exp((logits - top) * scale) : Floats{};
    }
    total += sum_of_lanes(sums);
  }
  return total;
}

SAPWOOD_END_KERNELS
