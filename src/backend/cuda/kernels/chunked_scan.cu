// The recurrence for rows of several tokens, 16 tokens at a time on tensor cores.
//
// With Q, K and V a chunk's rows, S the state before it, and each product of two tokens weighted by
// the decay between them, a chunk's updates, outputs and final state are
//
//   U = solver (V - K S)        O = Q S + scores U        S' = S + K^T U
//
// where scores is the lower triangle of Q K^T, and solver = (I + B L)^-1 B for strengths B and the
// strict lower triangle L of K K^T. Mamba-2 has neither K S nor L.
//
// The two small matrices do not depend on S, so one kernel makes them for all chunks at once. The
// other walks each row, with 16 value columns of a head's state in the float32 sums of each warp.
// It is bound by the latency of its chain of products.
#include "backend/cuda/kernels/recurrence.cuh"
#include "backend/cuda/kernels/running_sum.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kHalf = kChunkTokens / 2;

// A 16 by 16 matrix of sums, as two results of `multiply_add` side by side.
struct Square {
  // Entry `index` lies in this row and column.
  __device__ static int row(int index) { return lane_index() / 4 + index / 2 % 2 * kHalf; }
  __device__ static int column(int index) {
    return lane_index() % 4 * 2 + index % 2 + index / 4 * kHalf;
  }

  __device__ float& operator[](int index) { return halves[index / 4][index % 4]; }

  // As a left operand.
  __device__ uint4 pack() const {
    return {pack_pair(halves[0][0], halves[0][1]), pack_pair(halves[0][2], halves[0][3]),
            pack_pair(halves[1][0], halves[1][1]), pack_pair(halves[1][2], halves[1][3])};
  }

  __device__ void add_product(uint4 left, uint4 right) {
    multiply_add(halves[0], left, {right.x, right.y});
    multiply_add(halves[1], left, {right.z, right.w});
  }

  __device__ void scale_columns(const float* factors) {
#pragma unroll
    for (int index = 0; index < 8; index += 2) {
      const float2 pair = vector_at<float2>(factors + column(index));
      (*this)[index] *= pair.x;
      (*this)[index + 1] *= pair.y;
    }
  }

  float halves[2][4] = {};
};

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
  for (int size = kHalf; size > 0; size /= 2) {
    const int split_lane = 4 * ((Square::row(0) & -2 * size) + size - 1) + lane_index() % 4;
    const auto from_split = [&](int half, int index) {
      const float own = logs.at_token[half].at[index];
      const float split = size == kHalf ? logs.at_token[0].at[index] : own;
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

// A warp for each head of each chunk.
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
#pragma unroll
  for (int index = 0; index < 8; index += 2) {
    vector_at<uint32_t>(&summary.scores[Square::row(index)][Square::column(index)]) =
        pack_pair(overlaps.queries[index], overlaps.queries[index + 1]);
  }
  const float log_whole = __shfl_sync(kAllLanes, log_since_start, kChunkTokens - 1);
  __syncwarp();
  if (lane_index() < kChunkTokens) {
    summary.since_start[lane_index()] = __expf(log_since_start);
    summary.until_end[lane_index()] = __expf(log_whole - log_since_start);
    write_solver(lower[warp_index()], factor, summary);
  }
}

// The quarters of 16 by 16 values in shared memory, in reading order, each transposed if asked. As
// it is, that is the right operand of a product with the transpose.
template <bool kTransposed = false, class T, int kWidth>
__device__ uint4 load_quarters(const T (&rows)[kChunkTokens][kWidth], int column) {
  const int lane = lane_index();
  const uint32_t address = shared_address(&rows[lane % 8 + lane / 16 * 8][column + (lane & 8)]);
  uint4 quarters;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(quarters.x), "=r"(quarters.y), "=r"(quarters.z), "=r"(quarters.w)
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(quarters.x), "=r"(quarters.y), "=r"(quarters.z), "=r"(quarters.w)
                 : "r"(address));
  }
  return quarters;
}

__device__ uint32_t transpose_quarter(uint32_t quarter) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(quarter));
  return quarter;
}

constexpr int kBlockColumns = kWarps * 16;
constexpr int kPadding = 8;  // spreads the rows of a tile over the banks

// Starts copying the first `columns` of a tile, and zeros for the rest and for absent tokens.
template <int kWidth>
__device__ void fetch_tile(Bf16 (&tile)[kChunkTokens][kWidth], const Tensor& tensor,
                           const Chunk& chunk, int first_column, int columns = kWidth) {
  constexpr int kRowThreads = kThreads / kChunkTokens;
  const int token = threadIdx.x / kRowThreads;
  const bool present = token < chunk.token_count();
  const Bf16* source =
      element_at(tensor, chunk.first_token() + (present ? token : 0), first_column);
#pragma unroll
  for (int first = 0; first < kWidth - kPadding; first += 8 * kRowThreads) {
    if (const int column = first + threadIdx.x % kRowThreads * 8; column < kWidth - kPadding) {
      copy_async(&tile[token][column], source + (column < columns ? column : 0),
                 present && column < columns);
    }
  }
}

template <class T>
__device__ void fetch_whole(T& target, const void* source) {
  static_assert(sizeof(T) <= 16 * kThreads);
  if (threadIdx.x < sizeof(T) / 16) {
    copy_async(reinterpret_cast<uint4*>(&target) + threadIdx.x,
               static_cast<const uint4*>(source) + threadIdx.x, true);
  }
}

// One chunk's inputs in shared memory.
template <int kKeySize, bool kChannelwise>
struct Stage {
  static constexpr int kCount = kKeySize > 128 ? 3 : 4;

  __device__ void fetch(const RecurrenceProblem& problem, const Chunk& chunk, int64_t number,
                        int head, int first_column) {
    const RecurrenceSpec& spec = problem.spec;
    fetch_tile(queries, problem.convolved, chunk, spec.query_column(head));
    fetch_tile(keys[0], problem.convolved, chunk, spec.key_column(head));
    fetch_tile(values, problem.convolved, chunk, spec.value_column(head) + first_column,
               spec.value_size - first_column);
    const int64_t entry = number * spec.value_heads + head;
    fetch_whole(summary, problem.summaries + entry);
    if constexpr (kChannelwise) {
      fetch_tile(keys[1], problem.lasting_keys, chunk, head * kKeySize);
      fetch_whole(decays, problem.chunk_decays + entry * kKeySize);
    }
  }

  // Takes the transposed state through the chunk. Returns the transposed outputs.
  __device__ Square advance(Square (&state)[kKeySize / 16], bool is_delta, float skip) const {
    Square recalled;
    Square outputs;
#pragma unroll
    for (int tile = 0; tile < kKeySize / 16; ++tile) {
      const uint4 rounded = state[tile].pack();
      if (is_delta) {
        recalled.add_product(rounded, load_quarters(keys[0], 16 * tile));
      }
      outputs.add_product(rounded, load_quarters(queries, 16 * tile));
    }
    recalled.scale_columns(summary.since_start);
    outputs.scale_columns(summary.since_start);

    Channels own = Channels::unpack(load_quarters<true>(values, 16 * warp_index()));
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      outputs[index] += skip * own.at[index];
      own.at[index] -= recalled[index];
    }
    Square updates;
    updates.add_product(own.pack(), load_quarters(summary.solver, 0));
    outputs.add_product(updates.pack(), load_quarters(summary.scores, 0));

    updates.scale_columns(summary.until_end);
    const uint4 lasting = updates.pack();
    const float whole = summary.since_start[kChunkTokens - 1];
#pragma unroll
    for (int tile = 0; tile < kKeySize / 16; ++tile) {
      if constexpr (kChannelwise) {
        state[tile].scale_columns(decays + 16 * tile);
      } else {
#pragma unroll
        for (int index = 0; index < 8; ++index) {
          state[tile][index] *= whole;
        }
      }
      const uint4 right = load_quarters<true>(keys[kChannelwise ? 1 : 0], 16 * tile);
      state[tile].add_product(lasting, {right.x, right.z, right.y, right.w});
    }
    return outputs;
  }

  ChunkSummary summary;
  Bf16 queries[kChunkTokens][kKeySize + kPadding];
  Bf16 keys[kChannelwise ? 2 : 1][kChunkTokens][kKeySize + kPadding];  // then the lasting ones
  Bf16 values[kChunkTokens][kBlockColumns + kPadding];
  float decays[kKeySize];
};

__device__ void store_outputs(const Tensor& output, const Chunk& chunk, int first_column,
                              const Square& transposed) {
  const uint4 packed = transposed.pack();
  const uint32_t quarters[] = {packed.x, packed.z, packed.y, packed.w};
#pragma unroll
  for (int index = 0; index < 8; index += 2) {
    const uint32_t pair = transpose_quarter(quarters[index / 2]);
    if (const int token = Square::row(index); token < chunk.token_count()) {
      vector_at<uint32_t>(element_at(output, chunk.first_token() + token,
                                     first_column + Square::column(index))) = pair;
    }
  }
}

// Calls `body(first, second, stored)` for each pair of a warp's state and its place in the page.
template <int kTiles, class Body>
__device__ void for_each_pair(Square (&state)[kTiles], float* columns, const Body& body) {
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
    for (int index = 0; index < 8; index += 2) {
      float* cell = columns + 16 * (Square::row(index) * kTiles + tile) + Square::column(index);
      body(state[tile][index], state[tile][index + 1], vector_at<float2>(cell));
    }
  }
}

// A block for each 64 value columns of each head of each row.
template <int kKeySize, bool kChannelwise>
__global__ void __launch_bounds__(kThreads)
    scan_kernel(const __grid_constant__ RecurrenceProblem problem) {
  using Inputs = Stage<kKeySize, kChannelwise>;
  extern __shared__ uint4 memory[];
  Inputs* stages = reinterpret_cast<Inputs*>(memory);
  const RecurrenceSpec& spec = problem.spec;
  const int head = blockIdx.y;
  const int row_index = problem.batch.shape.single_rows + blockIdx.z;
  const BatchRow row = problem.batch.rows[row_index];
  const int first_number = first_chunk(problem.batch, row_index);
  const int chunks = ceil_div(row.token_count, kChunkTokens);
  const int block_column = blockIdx.x * kBlockColumns;
  const bool has_columns = block_column + 16 * warp_index() < spec.value_size;
  const int column = head * spec.value_size + block_column + 16 * warp_index();
  const float skip = spec.skips[head];

  float* stored = page_of<float>(problem, problem.states, row.slot) + column * kKeySize;
  Square state[kKeySize / 16];
  if (has_columns && !is_fresh(problem.batch, row)) {
    for_each_pair(state, stored, [](float& first, float& second, float2 pair) {
      first = pair.x;
      second = pair.y;
    });
  }
  take_turn();

  // A stage is refilled only once every warp has left it, which the barrier shows.
  for (int index = 1 - Inputs::kCount; index < chunks; ++index) {
    await_copies<Inputs::kCount - 2>();
    __syncthreads();
    if (const int ahead = index + Inputs::kCount - 1; ahead < chunks) {
      stages[ahead % Inputs::kCount].fetch(problem, {row, ahead * kChunkTokens},
                                           first_number + ahead, head, block_column);
    }
    commit_copies();
    if (index >= 0 && has_columns) {
      store_outputs(problem.output, {row, index * kChunkTokens}, column,
                    stages[index % Inputs::kCount].advance(state, spec.is_delta(), skip));
    }
  }
  if (has_columns && !problem.batch.shape.tentative) {
    for_each_pair(state, stored,
                  [](float first, float second, float2& pair) { pair = {first, second}; });
  }
}

}  // namespace

void scan_long_rows(const Queue& queue, const RecurrenceProblem& problem) {
  const RecurrenceSpec& spec = problem.spec;
  const BatchShape& shape = problem.batch.shape;
  const dim3 summaries(chunk_count(shape) - shape.single_rows, ceil_div(spec.value_heads, kWarps));
  const bool is_bounded = spec.decay_floor < 0 && spec.decay_floor >= kSteepestForOneSplit;
  const auto by_channel = is_bounded ? summarize_kernel<true> : summarize_kernel<true, true>;
  launch(queue, spec.is_channelwise() ? by_channel : summarize_kernel<false>,
         {.blocks = summaries, .threads = kThreads, .shares_multiprocessor = false}, problem);

  const dim3 blocks(ceil_div(spec.value_size, kBlockColumns), spec.value_heads,
                    shape.rows - shape.single_rows);
  with_head_shape(spec, [&](auto key_size, auto channelwise) {
    using Inputs = Stage<key_size, channelwise>;
    constexpr int kSharedBytes = Inputs::kCount * sizeof(Inputs);
    static_assert(kSharedBytes <= 99 * 1024);
    launch(queue, scan_kernel<key_size, channelwise>, {blocks, kThreads, kSharedBytes}, problem);
  });
}

}  // namespace sapwood::cuda
