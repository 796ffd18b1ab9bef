// Kernels that open and close a step; ops/step_ops.h and ops/attention.h say what they compute.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backend/cuda/kernels/queue.h"
#include "format/tensor.h"
#include "ops/batch.h"
#include "ops/dual_chunk.h"

namespace sapwood::cuda {

// A share of one decoding row's cache. Long rows are cut into more parts than short ones, so that
// blocks get about equal work whatever the mix of lengths.
struct alignas(16) DecodePart {
  int32_t row = 0;
  int32_t slot = 0;
  int32_t length = 0;
  int16_t index = 0;
  int16_t count = 0;  // of the row's parts, which are adjacent; 0 marks an unused entry
};

// The size of the list of parts, which depends only on the batch's shape.
constexpr int decode_part_count(int single_rows) {
  return single_rows + std::min(32 * single_rows, 128);
}

// The tokens that get parts of their own: those of single rows, or else a few drafts, for which
// latent attention would otherwise leave most of the GPU idle.
constexpr int split_tokens(const BatchShape& shape, int max_rows) {
  return shape.tentative && shape.tokens <= std::min(max_rows, 32) ? shape.tokens
                                                                   : shape.single_rows;
}

// Also plans decoding attention for all layers, in `parts`, for the first `split_tokens`.
void begin_step(const Queue& queue, const Batch& batch, int split_tokens, DecodePart* parts);
// Only plans.
void resume_step(const Queue& queue, const Batch& batch, int split_tokens, DecodePart* parts);

void rotary_angles(const Queue& queue, const Batch& batch, const float* frequencies,
                   float magnitude, const DualChunk& chunks, Tensor angles);

void adjust(const Queue& queue, const Batch& batch, const Adjustments& adjustments, Tensor logits,
            Tensor adjusted);

// For each row of logits. `best` and `arrivals` are zero between launches.
struct DrawState {
  unsigned long long best = 0;
  int32_t arrivals = 0;
  float threshold = 0;
};

void sample(const Queue& queue, const Batch& batch, Tensor logits, DrawState* states,
            TokenId* tokens);

void score(const Queue& queue, Tensor logits, const TokenId* targets, int top_count,
           Candidate* scores);

void score_watched(const Queue& queue, Tensor logits, const Candidate* scores, int top_count,
                   const TokenId* watched, int width, float* logprobs);

}  // namespace sapwood::cuda
