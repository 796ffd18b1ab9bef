// What chunked_scan.cu needs of each chunk that does not depend on the state: the solver, the
// scores and the decays. Bound by reading queries and keys, or where decays differ by channel, by
// the exponentials that fold them in.
//
// Work: a warp for each head of each chunk, 32 channels at a time.
//
// Memory: operands go from the rows straight to registers. Only the triangle to be solved passes
// through shared memory.
#include "backend/cuda/kernels/chunk_square.cuh"
#include "backend/cuda/kernels/recurrence.cuh"
#include "backend/cuda/kernels/running_sum.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;

// 32 channels of a chunk. A lane has eight of them, for token lane / 4 and the one 8 later.
struct Slab {
  __device__ static Slab load(const Tensor& tensor, const Chunk& chunk, int column) {
    Slab slab;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = Square::row(2 * half);
      const Bf16* source = element_at(tensor, chunk.first_token() + token, column);
      slab.tokens[half] = token < chunk.token_count() ? vector_at<uint4>(source) : uint4{};
    }
    return slab;
  }

  __device__ void store(const Tensor& tensor, const Chunk& chunk, int column) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (const int token = Square::row(2 * half); token < chunk.token_count()) {
        vector_at<uint4>(element_at(tensor, chunk.first_token() + token, column)) = tokens[half];
      }
    }
  }

  // Multiplies each entry by exp(exponent(half, channel)).
  template <class Exponent>
  __device__ Slab scaled(const Exponent& exponent) const {
    Slab slab;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Channels values = Channels::unpack(tokens[half]);
#pragma unroll
      for (int index = 0; index < 8; ++index) {
        values.at[index] *= __expf(exponent(half, index));
      }
      slab.tokens[half] = values.pack();
    }
    return slab;
  }

  // sums += this * other^T
  __device__ void multiply(const Slab& other, Square& sums) const {
    const auto& [early, late] = other.tokens;
    sums.add_product({tokens[0].x, tokens[1].x, tokens[0].y, tokens[1].y},
                     {early.x, early.y, late.x, late.y});
    sums.add_product({tokens[0].z, tokens[1].z, tokens[0].w, tokens[1].w},
                     {early.z, early.w, late.z, late.w});
  }

  uint4 tokens[2];
};

// The logarithms of a slab's decays since the start of its chunk.
struct SlabDecays {
  // Leaves nothing that a float can hold, and keeps sums small enough to take differences of.
  static constexpr float kSteepest = -100;

  __device__ SlabDecays(const RecurrenceProblem& problem, const Chunk& chunk, int head,
                        int column) {
    const Slab steps = Slab::load(problem.steps, chunk, column);
    const Channels bias = Channels::load(problem.spec.step_bias + column);
    const float rate = problem.spec.rates[head];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Channels step = Channels::unpack(steps.tokens[half]);
      const bool present = Square::row(2 * half) < chunk.token_count();
#pragma unroll
      for (int index = 0; index < 8; ++index) {
        const float own = log_decay(problem.spec, rate, step.at[index] + bias.at[index]);
        float& sum = at_token[half].at[index];
        sum =
            running_sum<4>(present ? fmaxf(own, kSteepest) : 0) + (half ? at_end[0].at[index] : 0);
        at_end[half].at[index] = __shfl_sync(kAllLanes, sum, kWarpSize - 4 + lane_index() % 4);
      }
    }
  }

  Channels at_token[2];
  Channels at_end[2];  // of each half
};

struct Overlaps {
  Square queries;  // with keys
  Square keys;
};

// The decay between two tokens is split into a factor for each, at a token between them. Half a
// chunk of decays no steeper than this fits a float, so one split in the middle then serves all
// pairs.
constexpr float kSteepestForOneSplit = -10;

// For any decay. Each pair is split where the two part ways as the chunk is halved again and again,
// so no factor exceeds 1.
__device__ void add_by_halving(const Slab& queries, const Slab& keys, const SlabDecays& logs,
                               Overlaps& overlaps) {
#pragma unroll 1
  for (int size = kHalfChunk; size > 0; size /= 2) {
    const int split_lane = 4 * ((Square::row(0) & -2 * size) + size - 1) + lane_index() % 4;
    const auto from_split = [&](int half, int index) {
      const float own = logs.at_token[half].at[index];
      const float split = size == kHalfChunk ? logs.at_token[0].at[index] : own;
      return -fabsf(own - __shfl_sync(kAllLanes, split, split_lane));
    };
    const Slab split_keys = keys.scaled(from_split);
    Overlaps all;
    queries.scaled(from_split).multiply(split_keys, all.queries);
    split_keys.multiply(split_keys, all.keys);
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      const bool parts_here = ((Square::row(index) ^ Square::column(index)) & -size) == size;
      overlaps.queries[index] += parts_here ? all.queries[index] : 0;
      overlaps.keys[index] += parts_here ? all.keys[index] : 0;
    }
  }
}

template <bool kUnbounded>
__device__ void add_decayed_slab(const RecurrenceProblem& problem, const Chunk& chunk, int number,
                                 int head, int column, Overlaps& overlaps) {
  const int key_column = problem.spec.key_width() + column;
  const Slab queries = Slab::load(problem.convolved, chunk, column);
  const Slab keys = Slab::load(problem.convolved, chunk, key_column);
  const SlabDecays logs(problem, chunk, head, column);
  const auto since_start = [&](int half, int index) { return logs.at_token[half].at[index]; };
  const auto until = [&](int end) {
    return [&, end](int half, int index) {
      return logs.at_end[end].at[index] - since_start(half, index);
    };
  };
  const auto since_middle = [&](int half, int index) { return -until(0)(half, index); };

  if constexpr (!kUnbounded) {
    const Slab earlier_keys = keys.scaled(until(0));
    queries.scaled(since_middle).multiply(earlier_keys, overlaps.queries);
    keys.scaled(since_middle).multiply(earlier_keys, overlaps.keys);
  } else {
    add_by_halving(queries, keys, logs, overlaps);
  }
  queries.scaled(since_start).store(problem.convolved, chunk, column);
  keys.scaled(since_start).store(problem.convolved, chunk, key_column);
  keys.scaled(until(1)).store(problem.lasting_keys, chunk, column);
  float* decays = problem.chunk_decays + int64_t{number} * problem.spec.step_width() + column;
  if (lane_index() < 4) {
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      decays[index] = __expf(logs.at_end[1].at[index]);
    }
  }
}

__device__ void write_scores(Square& scores, ChunkSummary& summary) {
#pragma unroll
  for (int index = 0; index < 8; index += 2) {
    vector_at<uint32_t>(&summary.scores[Square::row(index)][Square::column(index)]) =
        pack_pair(scores[index], scores[index + 1]);
  }
}

// Lane j finds column j by forward substitution. `lower` is B L, and `factor` is B's entry j.
__device__ void write_solver(const float (&lower)[kChunkTokens][kChunkTokens], float factor,
                             ChunkSummary& summary) {
  float solved[kChunkTokens];
#pragma unroll
  for (int token = 0; token < kChunkTokens; ++token) {
    solved[token] = token == lane_index() ? factor : 0;
#pragma unroll
    for (int earlier = 0; earlier < token; ++earlier) {
      solved[token] -= lower[token][earlier] * solved[earlier];
    }
    summary.solver[token][lane_index()] = __bfloat16_as_ushort(__float2bfloat16(solved[token]));
  }
}

template <bool kChannelwise, bool kUnbounded = false>
__global__ void __launch_bounds__(kThreads)
    summarize_kernel(const __grid_constant__ RecurrenceProblem problem) {
  __shared__ __align__(16) float lower[kWarps][kChunkTokens][kChunkTokens];
  const RecurrenceSpec& spec = problem.spec;
  const int number = problem.batch.shape.single_rows + blockIdx.x;
  const int head = blockIdx.y * kWarps + warp_index();
  const Chunk chunk = find_chunk(problem.batch, number);
  take_turn();
  if (head >= spec.value_heads || chunk.token_count() <= 0) {
    return;
  }

  // Lane t stands for token t. Those beyond the end neither decay nor update.
  const int token = chunk.first_token() + lane_index();
  const bool present = lane_index() < chunk.token_count();
  const float factor = present ? strength(problem, token, head) : 0;
  const float own = present ? own_overlap(problem, token, head) : 0;
  const float log_since_start = running_sum(
      present && !kChannelwise ? log_decay(spec, spec.rates[head], head_step(problem, token, head))
                               : 0);
  Overlaps overlaps;
#pragma unroll(kChannelwise ? 1 : 4)
  for (int channel = 0; channel < spec.key_size; channel += 32) {
    const int column = spec.query_column(head) + channel + lane_index() % 4 * 8;
    if constexpr (kChannelwise) {
      add_decayed_slab<kUnbounded>(problem, chunk, number, head, column, overlaps);
    } else {
      const Slab keys = Slab::load(problem.convolved, chunk, spec.key_width() + column);
      Slab::load(problem.convolved, chunk, column).multiply(keys, overlaps.queries);
      keys.multiply(keys, overlaps.keys);
    }
  }

#pragma unroll
  for (int index = 0; index < 8; ++index) {
    const int row = Square::row(index);
    const int column = Square::column(index);
    const float decay = __expf(__shfl_sync(kAllLanes, log_since_start, row) -
                               __shfl_sync(kAllLanes, log_since_start, column));
    const float coupling = overlaps.keys[index] * decay * __shfl_sync(kAllLanes, factor, row);
    lower[warp_index()][row][column] = spec.is_delta() ? coupling : 0;
    const float diagonal = __shfl_sync(kAllLanes, own, row);
    overlaps.queries[index] = column < row    ? overlaps.queries[index] * decay
                              : column == row ? diagonal
                                              : 0;
  }
  ChunkSummary& summary = problem.summaries[int64_t{number} * spec.value_heads + head];
  write_scores(overlaps.queries, summary);
  const float log_whole = __shfl_sync(kAllLanes, log_since_start, kChunkTokens - 1);
  __syncwarp();
  if (lane_index() < kChunkTokens) {
    summary.since_start[lane_index()] = __expf(log_since_start);
    summary.until_end[lane_index()] = __expf(log_whole - log_since_start);
    write_solver(lower[warp_index()], factor, summary);
  }
}

}  // namespace

void summarize_chunks(const Queue& queue, const RecurrenceProblem& problem) {
  const RecurrenceSpec& spec = problem.spec;
  const BatchShape& shape = problem.batch.shape;
  const dim3 blocks(chunk_count(shape) - shape.single_rows, ceil_div(spec.value_heads, kWarps));
  const bool is_bounded = spec.decay_floor < 0 && spec.decay_floor >= kSteepestForOneSplit;
  const auto by_channel = is_bounded ? summarize_kernel<true> : summarize_kernel<true, true>;
  launch(queue, spec.is_channelwise() ? by_channel : summarize_kernel<false>,
         {.blocks = blocks, .threads = kThreads, .shares_multiprocessor = false}, problem);
}

}  // namespace sapwood::cuda
