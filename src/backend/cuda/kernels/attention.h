// Attention over a paged cache whose pages are [kv_heads, page_tokens, head_size].
#pragma once

#include "backend/cuda/kernels/queue.h"
#include "backend/cuda/kernels/step.h"
#include "ops/attention.h"

namespace sapwood::cuda {

inline constexpr int kMaxHeadSize = 256;

struct AttentionProblem {
  AttentionSpec spec;
  Batch batch;
  int group = 0;
  int page_shift = 0;  // log2 of the tokens in a page
  void* keys = nullptr;
  void* values = nullptr;
  Tensor angles;
  Tensor qkv;
  Tensor output;
  bool fp8_cache = false;

  constexpr int group_size() const { return spec.query_heads / spec.kv_heads; }
};

// Where the parts of a decoding row meet.
struct DecodeWorkspace {
  const DecodePart* parts = nullptr;
  float* outputs = nullptr;     // [parts, query_heads, head_size]
  float* log_masses = nullptr;  // [parts, query_heads]
  int32_t* arrivals = nullptr;  // [rows, query_heads] zero between launches
};

// The whole op for the rows that feed one token.
void attend_single_rows(const Queue& queue, const AttentionProblem& problem,
                        const DecodeWorkspace& workspace);

// For the other rows: first their keys and values enter the cache, then one of two kernels attends.
void cache_long_rows(const Queue& queue, const AttentionProblem& problem);
void attend_long_rows(const Queue& queue, const AttentionProblem& problem);

bool hopper_attention_takes(const Queue& queue, const AttentionSpec& spec, int page_tokens);
void attend_long_rows_hopper(const Queue& queue, const AttentionProblem& problem);

}  // namespace sapwood::cuda
