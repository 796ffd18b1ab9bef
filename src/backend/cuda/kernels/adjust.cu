// Penalties, biases and masks, in one pass that is bound by reading and writing the logits.
//
// A block owns a run of one row's tokens: their logits, their tallies, and the biases that name
// them. So no two blocks touch the same memory.
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/logits.cuh"
#include "backend/cuda/kernels/step.h"
#include "ops/adjustment.h"

namespace sapwood::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kThreadTokens = 8;
constexpr int kBlockTokens = kThreads * kThreadTokens;

__global__ void __launch_bounds__(kThreads)
    adjust_kernel(const __grid_constant__ Batch batch, Adjustments adjustments, Tensor logits,
                  Tensor adjusted) {
  take_turn();
  const int first = blockIdx.y * kBlockTokens;
  const int end = min(first + kBlockTokens, logits.columns);
  const AdjustedRow row = adjustments.rows[blockIdx.x];
  const Penalties penalties = batch.sampled[blockIdx.x].sampling.penalties;
  const int slot = batch.rows[batch.sampled[blockIdx.x].row].slot;
  const TokenId uncounted = row.counts_last_token != 0 ? batch.state.last_tokens[slot] : -1;
  Tally* tallies = adjustments.tallies + int64_t{slot} * adjustments.tally_stride;
  const uint32_t* mask = adjustments.masks + int64_t{row.mask} * adjustments.mask_words;
  const float* source = Values::row(logits, blockIdx.x).data;
  float* target = static_cast<float*>(adjusted.data) + blockIdx.x * adjusted.stride;

  // All loads come before the first store, so that they are in flight together.
  float values[kThreadTokens];
  Tally seen[kThreadTokens];
#pragma unroll
  for (int turn = 0; turn < kThreadTokens; ++turn) {
    const int token = min(first + turn * kThreads + static_cast<int>(threadIdx.x), end - 1);
    const float logit = source[token];
    values[turn] = row.mask < 0 || mask_allows(mask, token) ? logit : -INFINITY;
    seen[turn] = penalties.any() ? tallies[token] : 0;
  }
#pragma unroll
  for (int turn = 0; turn < kThreadTokens; ++turn) {
    if (const int token = first + turn * kThreads + threadIdx.x; token < end) {
      if (token == uncounted && penalties.any()) {
        tallies[token] = seen[turn] = count_once_more(seen[turn]);
      }
      if (penalties.any()) {
        seen[turn] = count_lineage(adjustments, blockIdx.x, token, seen[turn]);
      }
      target[token] = penalize(values[turn], seen[turn], penalties);
    }
  }
  __syncthreads();
  for (int index = threadIdx.x; index < row.bias_count; index += kThreads) {
    const TokenBias entry = adjustments.biases[row.first_bias + index];
    if (entry.token >= first && entry.token < end) {
      target[entry.token] += entry.bias;
    }
  }
}

}  // namespace

void adjust(const Queue& queue, const Batch& batch, const Adjustments& adjustments, Tensor logits,
            Tensor adjusted) {
  const Grid grid{.blocks = dim3(logits.rows, ceil_div(logits.columns, kBlockTokens)),
                  .threads = kThreads,
                  .shares_multiprocessor = logits.rows <= 8};
  launch(queue, adjust_kernel, grid, batch, adjustments, logits, adjusted);
}

}  // namespace sapwood::cuda
