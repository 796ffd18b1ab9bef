// The kernels of a recurrent layer.
//
//   tail page   bfloat16 [kTaps - 1][channel], which loses nothing, as the inputs are bfloat16
//   state page  float32 [head][value column][key channel]
#pragma once

#include "backend/cuda/kernels/queue.h"
#include "ops/recurrence.h"

namespace sapwood::cuda {

// Rows are cut into chunks of this many tokens, the side of one matrix instruction.
inline constexpr int kChunkTokens = 16;

// What the scan needs to know of one chunk of one head, beyond queries, keys and values.
struct alignas(16) ChunkSummary {
  uint16_t solver[kChunkTokens][kChunkTokens];  // bfloat16: from errors to updates
  uint16_t scores[kChunkTokens][kChunkTokens];  // bfloat16: from updates to outputs
  float since_start[kChunkTokens];              // the decay up to and including each token
  float until_end[kChunkTokens];                // the decay after it
};

// Chunks are numbered with gaps, so that a row's first number follows from the row alone.
constexpr int chunk_count(const BatchShape& shape) {
  return shape.rows + (shape.tokens - shape.single_rows) / kChunkTokens;
}

struct RecurrenceProblem {
  RecurrenceSpec spec;
  Batch batch;
  int group = 0;
  PlaneView tails;
  PlaneView states;
  Tensor qkv;
  Tensor steps;
  Tensor strengths;
  Tensor output;

  Tensor convolved;  // bfloat16 [tokens, channels]
  // [tokens, key_heads] a token's query times its own key, taken before both are rounded. Under
  // steep decay an output is little more than this, which may cancel to less than their rounding.
  float* own_overlaps = nullptr;
  ChunkSummary* summaries = nullptr;  // [chunks, value_heads]
  // Decays that differ by channel are folded into the vectors. Convolved queries and keys take the
  // decay since the chunk's start, and these keys the decay until its end.
  Tensor lasting_keys;            // bfloat16 [tokens, key_width]
  float* chunk_decays = nullptr;  // [chunks, step_width]
};

// Key sizes are 32, 64, 128 or 256, and value sizes multiples of 16. A pass convolves, and then
// advances the state of each kind of row that it has.
void convolve(const Queue& queue, const RecurrenceProblem& problem);
void scan_single_rows(const Queue& queue, const RecurrenceProblem& problem);
void summarize_chunks(const Queue& queue, const RecurrenceProblem& problem);
void scan_long_rows(const Queue& queue, const RecurrenceProblem& problem);  // after the summaries

// The same for rows of at most 64 tokens, which may be trees, one token at a time.
void convolve_drafts(const Queue& queue, const RecurrenceProblem& problem);
void walk_drafts(const Queue& queue, const RecurrenceProblem& problem);

}  // namespace sapwood::cuda
