// Sampling without a sort, in two kernels that are bound by reading the logits.
//
// `find_threshold` gives each row one block, which leaves at once if the row has no filter. Else it
// finds a cheap lower bound, gathers the few logits above it into shared memory, and selects the
// exact threshold among them by histograms over their bits.
//
// `draw` splits each row over many blocks, which meet in one atomic maximum. All sums that order
// could affect are over integers, so a draw repeats exactly.
#include <cfloat>

#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/logits.cuh"
#include "backend/cuda/kernels/running_sum.cuh"
#include "backend/cuda/kernels/step.h"
#include "ops/sampling_noise.h"

namespace sapwood::cuda {
namespace {

constexpr int kSelectThreads = 1024;  // and as many histogram bins
constexpr int kBinBits = 10;
constexpr int kMaxCandidates = 8192;
constexpr float kMassUnits = 0x1p31F;  // the whole probability, in fixed point
constexpr int kDrawThreads = 256;
static_assert(1 << kBinBits == kSelectThreads && kSelectThreads <= kMaxCandidates);

// The sum of `value` over the block's threads before this one.
__device__ uint32_t sum_before(uint32_t value) {
  __shared__ uint32_t warp_sums[kWarpSize];
  const uint32_t running = running_sum(value);
  if (lane_index() == kWarpSize - 1) {
    warp_sums[warp_index()] = running;
  }
  __syncthreads();
  const uint32_t share = lane_index() < warp_index() ? warp_sums[lane_index()] : 0;
  return warp_reduce(share, Sum{}) + running - value;
}

// The least value in [lowest, highest] such that those greater weigh less than `budget`.
template <class Weigh>
__device__ float select(Values values, float lowest, float highest, uint32_t budget, Weigh weigh) {
  __shared__ uint32_t bins[kSelectThreads];
  const uint32_t bottom = ordered_bits(lowest);
  uint32_t top = ordered_bits(highest);
  uint32_t span = top - bottom;
  while (span > 0) {
    const int shift = max(0, 32 - __clz(span) - kBinBits);
    bins[threadIdx.x] = 0;
    __syncthreads();
    values.for_each([&](float value, int) {
      if (const uint32_t depth = top - ordered_bits(value); depth <= span) {
        atomicAdd(&bins[depth >> shift], weigh(value));
      }
    });
    __syncthreads();
    // Go on inside the deepest bin that starts within the budget.
    const uint32_t above = sum_before(bins[threadIdx.x]);
    const bool reached = above < budget && threadIdx.x <= span >> shift;
    const Rank deepest = block_reduce(reached ? Rank{threadIdx.x} << 32 | above : 0, Max{});
    const uint32_t skipped = static_cast<uint32_t>(deepest >> 32) << shift;
    budget -= static_cast<uint32_t>(deepest);
    top -= skipped;
    span = min(span - skipped, (1U << shift) - 1);
  }
  return from_ordered_bits(top);
}

// Returns values that include all those at or above `bound`: only those, if they fit `room`.
__device__ Values narrow_to(Values values, float bound, float* room) {
  __shared__ int count;
  if (threadIdx.x == 0) {
    count = 0;
  }
  __syncthreads();
  values.for_each([&](float value, int) {
    if (value >= bound) {
      if (const int place = atomicAdd(&count, 1); place < kMaxCandidates) {
        room[place] = value;
      }
    }
  });
  __syncthreads();
  return count <= kMaxCandidates ? Values{room, count} : values;
}

__global__ void __launch_bounds__(kSelectThreads)
    find_threshold_kernel(const SampledRow* rows, Tensor logits, DrawState* states) {
  __shared__ float candidates[kMaxCandidates];
  take_turn();
  const Sampling sampling = rows[blockIdx.x].sampling;
  Values values = Values::row(logits, blockIdx.x);
  const bool has_top_k = sampling.top_k > 0 && sampling.top_k < values.count;
  float threshold = -FLT_MAX;  // masked tokens, which may be nearly all, then cost no more work
  if (sampling.temperature > 0 && (has_top_k || sampling.top_p < 1 || sampling.min_p > 0)) {
    float own_peak = -INFINITY;
    values.for_each([&](float value, int) { own_peak = fmaxf(own_peak, value); });
    const float peak = block_reduce(own_peak, Max{}, -INFINITY);

    if (has_top_k) {
      // The k-th of the threads' peaks is at most the k-th of all values, and close to it.
      const auto one = [](float) { return 1U; };
      candidates[threadIdx.x] = own_peak;
      const float bound =
          select({candidates, kSelectThreads}, fminf(threshold, peak), peak, sampling.top_k, one);
      values = narrow_to(values, bound, candidates);
      threshold = select(values, bound, peak, sampling.top_k, one);
    }
    if (sampling.top_p < 1) {
      const float sharpness = kLog2E / sampling.temperature;
      const auto mass_of = [&](float value) { return fast_exp2((value - peak) * sharpness); };
      unsigned long long fixed_mass = 0;
      values.for_each([&](float value, int) {
        fixed_mass += value >= threshold ? __float2ull_rn(mass_of(value) * 0x1p40F) : 0;
      });
      const float mass = block_reduce(fixed_mass, Sum{}) * 0x1p-40F;
      if (!has_top_k) {
        // All values below this bound together hold less than 1 - p.
        threshold =
            fminf(peak, peak + log2f((1 - sampling.top_p) * mass / values.count) / sharpness);
        values = narrow_to(values, threshold, candidates);
      }
      const float unit = kMassUnits / mass;
      threshold =
          select(values, threshold, peak, max(1U, __float2uint_ru(sampling.top_p * kMassUnits)),
                 [&](float value) { return __float2uint_rn(mass_of(value) * unit); });
    }
    if (sampling.min_p > 0) {
      threshold = fmaxf(threshold, peak + sampling.temperature * logf(sampling.min_p));
    }
    threshold = fminf(threshold, peak);
  }
  if (threadIdx.x == 0) {
    states[blockIdx.x].threshold = threshold;
  }
}

__global__ void __launch_bounds__(kDrawThreads)
    draw_kernel(const __grid_constant__ Batch batch, Tensor logits, DrawState* states,
                TokenId* tokens) {
  const SampledRow row = batch.sampled[blockIdx.x];
  const int slot = batch.rows[row.row].slot;
  const uint64_t stream = noise_stream(row.sampling.seed, batch.row_lengths[row.row]);
  take_turn();
  DrawState& state = states[blockIdx.x];
  const Values values = Values::row(logits, blockIdx.x);
  const int first = blockIdx.y * kDrawThreads + threadIdx.x;
  const int step = gridDim.y * kDrawThreads;
  Rank best = rank_of(-INFINITY, 0);
  if (row.sampling.temperature == 0) {
    values.for_each(first, step,
                    [&](float value, int token) { best = max(best, rank_of(value, token)); });
  } else {
    const float threshold = state.threshold;
    values.for_each(first, step, [&](float value, int token) {
      if (value >= threshold) {
        const float noisy = value / row.sampling.temperature + gumbel_noise(stream, token);
        best = max(best, rank_of(noisy, token));
      }
    });
  }
  best = block_reduce(best, Max{});
  if (threadIdx.x == 0) {
    atomicMax(&state.best, best);
  }
  if (is_last_to_arrive(&state.arrivals, gridDim.y) && threadIdx.x == 0) {
    const int token = ranked_token(atomicExch(&state.best, 0));
    tokens[blockIdx.x] = token;
    batch.state.last_tokens[slot] = token;
  }
}

}  // namespace

void sample(const Queue& queue, const Batch& batch, Tensor logits, DrawState* states,
            TokenId* tokens) {
  launch(queue, find_threshold_kernel, {dim3(logits.rows), kSelectThreads}, batch.sampled, logits,
         states);
  const int most_blocks = ceil_div(logits.columns, 8 * kDrawThreads);
  const int row_blocks = std::min(most_blocks, ceil_div(16 * queue.multiprocessors, logits.rows));
  const Grid grid{.blocks = dim3(logits.rows, row_blocks),
                  .threads = kDrawThreads,
                  .shares_multiprocessor = logits.rows <= 8};
  launch(queue, draw_kernel, grid, batch, logits, states, tokens);
}

}  // namespace sapwood::cuda
