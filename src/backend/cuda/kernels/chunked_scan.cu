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
// The two small matrices do not depend on S, so chunk_summary.cu makes them for all chunks at once.
// This kernel walks each row, and is bound by the latency of its chain of products.
//
// Work: a block takes 64 value columns of one head of a row, 16 for each warp.
//
// Memory: a warp's columns of the state stay in its float32 sums, transposed. Chunks stream through
// a ring in shared memory.
#include "backend/cuda/kernels/chunk_square.cuh"
#include "backend/cuda/kernels/load_matrices.cuh"
#include "backend/cuda/kernels/recurrence.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kBlockColumns = kWarps * 16;
constexpr int kPadding = 8;  // spreads the rows of a tile over the banks

// The quarters of 16 by 16 values in shared memory, in reading order, each transposed if asked. As
// it is, that is the right operand of a product with the transpose.
template <bool kTransposed = false, class T, int kWidth>
__device__ uint4 load_quarters(const T (&rows)[kChunkTokens][kWidth], int column) {
  const int lane = lane_index();
  return load_matrices<kTransposed>(
      shared_address(&rows[lane % 8 + lane / 16 * 8][column + (lane & 8)]));
}

__device__ uint32_t transpose_quarter(uint32_t quarter) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(quarter));
  return quarter;
}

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
  const dim3 blocks(ceil_div(spec.value_size, kBlockColumns), spec.value_heads,
                    shape.rows - shape.single_rows);
  with_head_shape(spec, [&](auto key_size, auto channelwise) {
    using Inputs = Stage<key_size, channelwise>;
    constexpr int kSharedBytes = Inputs::kCount * sizeof(Inputs);
    static_assert(kSharedBytes <= kPortableSharedBytes);
    launch(queue, scan_kernel<key_size, channelwise>, {blocks, kThreads, kSharedBytes}, problem);
  });
}

}  // namespace sapwood::cuda
