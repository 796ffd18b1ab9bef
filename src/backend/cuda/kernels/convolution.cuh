// Reading the inputs of a recurrent layer's convolution, and replacing a row's tail.
#pragma once

#include "backend/cuda/kernels/recurrence.cuh"
#include "ops/row_tree.h"

namespace sapwood::cuda {

inline constexpr int kTaps = RecurrenceSpec::kTaps;
inline constexpr int kTailTokens = kTaps - 1;

// A row's inputs to the convolution, for 8 channels. The tail has those before its first token.
struct ConvolutionInputs {
  __device__ ConvolutionInputs(const RecurrenceProblem& problem, const BatchRow& row, int channel)
      : first(element_at(problem.qkv, row.first_token, channel)),
        stride(problem.qkv.stride),
        tail(page_of<Bf16>(problem, problem.tails, row.slot) + channel),
        channels(problem.spec.channels()),
        fresh(is_fresh(problem.batch, row)) {}

  __device__ uint4 operator[](int offset) const {
    if (offset >= 0) {
      return vector_at<uint4>(first + offset * stride);
    }
    return fresh ? uint4{} : vector_at<uint4>(tail + (kTailTokens + offset) * channels);
  }

  // The last inputs on the way to a token.
  template <int kCount>
  __device__ void read_up_to(const RowTree& tree, int offset, uint4 (&inputs)[kCount]) const {
#pragma unroll
    for (int index = kCount - 1; index >= 0; --index, offset = tree.parent(offset)) {
      inputs[index] = (*this)[offset];
    }
  }

  __device__ void replace_tail(const uint4 (&last)[kTailTokens]) const {
#pragma unroll
    for (int index = 0; index < kTailTokens; ++index) {
      vector_at<uint4>(tail + index * channels) = last[index];
    }
  }

  const Bf16* first;
  int64_t stride;
  Bf16* tail;
  int channels;
  bool fresh;
};

}  // namespace sapwood::cuda
