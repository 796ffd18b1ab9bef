// Writing RoundedRows.
#pragma once

#include <cuda_fp8.h>

#include "backend/cuda/kernels/primitives.cuh"
#include "backend/cuda/kernels/rounded_rows.h"
#include "format/e4m3.h"

namespace sapwood::cuda {

// Rounds the inputs of one step of one row, given the largest magnitude among them.
class Rounding {
 public:
  __device__ Rounding(Element element, float largest) : is_integer_(element == Element::kI8) {
    scale_ = fmaxf(largest, 1e-30F) * (is_integer_ ? 1.0F / 127 : 1 / kLargestE4M3);
    factor_ = __fdividef(1, scale_);
  }

  __device__ float scale() const { return scale_; }

  // The word that holds two adjacent columns, and the two that lie 8 further on.
  __device__ uint32_t word(float2 first, float2 second) const {
    return __byte_perm(two_codes(first.x, second.x), two_codes(first.y, second.y), 0x5410);
  }

 private:
  __device__ uint32_t two_codes(float low, float high) const {
    if (is_integer_) {
      // The sum rounds to an integer, which lands in its last bits.
      return __byte_perm(__float_as_uint(low * factor_ + 0x1.8p23F),
                         __float_as_uint(high * factor_ + 0x1.8p23F), 0x40);
    }
    return __nv_cvt_float2_to_fp8x2({low * factor_, high * factor_}, __NV_SATFINITE, __NV_E4M3);
  }

  bool is_integer_;
  float scale_;
  float factor_;
};

__device__ inline float* scales_of(const RoundedRows& rows) {
  return reinterpret_cast<float*>(rows.codes + rows.code_bytes());
}

// Each lane of a half warp brings eight bfloat16 values from `column` on, which together are a
// step.
__device__ inline void round_step(const RoundedRows& output, int row, int column, uint4 values) {
  const unsigned lanes = 0xffffU << (lane_index() & 16);
  const auto sizes = [](uint32_t first, uint32_t second) {
    return __vmaxu2(first & 0x7fff7fff, second & 0x7fff7fff);
  };
  const uint32_t pair = __vmaxu2(sizes(values.x, values.y), sizes(values.z, values.w));
  uint32_t largest = max(pair << 16, pair & 0xffff0000);
#pragma unroll
  for (int bit = 1; bit < 16; bit *= 2) {
    largest = max(largest, __shfl_xor_sync(lanes, largest, bit));
  }
  const Rounding rounding(output.element, __uint_as_float(largest));
  // Of two neighbors, the first writes words 0 and 1 of their columns, and the second the others.
  const bool is_second = lane_index() % 2 == 1;
  const auto word = [&](uint32_t early, uint32_t late) {
    const uint32_t other = __shfl_xor_sync(lanes, is_second ? early : late, 1);
    return rounding.word(unpack_pair(is_second ? other : early),
                         unpack_pair(is_second ? late : other));
  };
  vector_at<uint2>(output.codes + int64_t{row} * output.steps * kStepColumns + column) = {
      word(values.x, values.z), word(values.y, values.w)};
  if (column % kStepColumns == 0) {
    scales_of(output)[output.scale_index(row, column / kStepColumns)] = rounding.scale();
  }
}

}  // namespace sapwood::cuda
