// Logprobs. One block reads a row twice, for its peak and its mass. Each thread also keeps the best
// of its own tokens that is not yet reported, so a further alternative costs only a second look at
// the tokens of the thread that gave the last one.
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/logits.cuh"
#include "backend/cuda/kernels/step.h"

namespace sapwood::cuda {
namespace {

constexpr int kThreads = 1024;

__global__ void __launch_bounds__(kThreads)
    score_kernel(Tensor logits, const TokenId* targets, int top_count, Candidate* scores) {
  take_turn();
  const Values values = Values::row(logits, blockIdx.x);
  Rank own_best = 0;
  values.for_each([&](float value, int token) { own_best = max(own_best, rank_of(value, token)); });
  Rank best = block_reduce(own_best, Max{});
  const float peak = ranked_value(best);
  float mass = 0;
  values.for_each([&](float value, int) { mass += __expf(value - peak); });
  const float log_mass = logf(block_reduce(mass, Sum{}));

  Candidate* row_scores = scores + blockIdx.x * (1 + top_count);
  if (threadIdx.x == 0) {
    const TokenId target = targets[blockIdx.x];
    row_scores[0] = {target, values[target] - peak - log_mass};
  }
  for (int place = 1; place <= top_count; ++place) {
    const int owner = ranked_token(best) % kThreads;
    Rank next = 0;
    values.for_each(owner + threadIdx.x * kThreads, kThreads * kThreads,
                    [&](float value, int token) {
                      const Rank rank = rank_of(value, token);
                      next = rank < best ? max(next, rank) : next;
                    });
    next = block_reduce(next, Max{});
    if (threadIdx.x == owner) {
      row_scores[place] = {ranked_token(best), ranked_value(best) - peak - log_mass};
      own_best = next;
    }
    best = block_reduce(own_best, Max{});
  }
}

__global__ void score_watched_kernel(Tensor logits, const Candidate* scores, int top_count,
                                     const TokenId* watched, int width, float* logprobs) {
  take_turn();
  const Values values = Values::row(logits, blockIdx.x);
  const Candidate known = scores[blockIdx.x * (1 + top_count)];
  for (int column = threadIdx.x; column < width; column += kWarpSize) {
    const int entry = blockIdx.x * width + column;
    logprobs[entry] = known.logprob + (values[watched[entry]] - values[known.token]);
  }
}

}  // namespace

void score(const Queue& queue, Tensor logits, const TokenId* targets, int top_count,
           Candidate* scores) {
  const Grid grid{.blocks = dim3(logits.rows), .threads = kThreads, .shares_multiprocessor = false};
  launch(queue, score_kernel, grid, logits, targets, top_count, scores);
}

void score_watched(const Queue& queue, Tensor logits, const Candidate* scores, int top_count,
                   const TokenId* watched, int width, float* logprobs) {
  launch(queue, score_watched_kernel, {dim3(logits.rows), kWarpSize}, logits, scores, top_count,
         watched, width, logprobs);
}

}  // namespace sapwood::cuda
