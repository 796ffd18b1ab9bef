// Flash attention within segments, in both directions and with no cache. Bound by the warp-wide
// matrix instruction, and for small heads by the exponentials.
//
// Work: a block takes one head of a tile of one segment's queries through all of the segment's
// keys. Each of its four warps has one strip of 16 queries, or two where segments are long, which
// halves the reads of shared memory for each product.
//
// Memory: a tile each of queries, keys and values in shared memory, with heads padded by zeros to a
// multiple of 16. Keys load while values are in use, and values while keys are.
#include "backend/cuda/kernels/encoder.h"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/load_matrices.cuh"
#include "backend/cuda/kernels/segment_strip.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kTileKeys = 64;
constexpr int kLongSegmentTokens = 256;  // on average

template <int kHeadSize, int kStrips>
struct Shared {
  static constexpr int kTileQueries = kWarps * kStrips * kStripQueries;
  using Head = Bf16[kHeadSize + 8];  // the padding spreads 8 rows over all banks

  Head queries[kTileQueries];
  Head keys[kTileKeys];
  Head values[kTileKeys];
};

// Starts to fill `target` with the head at `column` of the rows from `first` on, and with zeros
// from `end` on.
template <int kRows, int kPitch>
__device__ void load_heads(const Tensor& qkv, int column, int head_size, int first, int end,
                           Bf16 (&target)[kRows][kPitch]) {
  constexpr int kVectors = kPitch / 8 - 1;
  static_assert(kRows * kVectors % kThreads == 0);
#pragma unroll
  for (int turn = 0; turn < kRows * kVectors / kThreads; ++turn) {
    const int index = turn * kThreads + threadIdx.x;
    const int row = index / kVectors;
    const int dimension = index % kVectors * 8;
    const bool present = first + row < end && dimension < head_size;
    copy_async(
        &target[row][dimension],
        row_of<Bf16>(qkv, present ? first + row : first) + (present ? column + dimension : 0),
        present);
  }
  commit_copies();
}

// The 16 x 16 values of a tile from this row and column on.
template <bool kTransposed, class Head>
__device__ uint4 load_square(const Head* tile, int row, int column) {
  return load_matrices<kTransposed>(&tile[row + lane_index() % 16][column + lane_index() / 16 * 8]);
}

template <int kHeadSize, int kStrips>
__device__ void score_keys(const Shared<kHeadSize, kStrips>& shared, int first_query,
                           Strip<kHeadSize, kTileKeys> (&strips)[kStrips]) {
#pragma unroll
  for (Strip<kHeadSize, kTileKeys>& strip : strips) {
    strip.for_each(strip.scores, [](float& score, int, int) { score = 0; });
  }
#pragma unroll
  for (int dimension = 0; dimension < kHeadSize; dimension += 16) {
    uint4 queries[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      queries[strip] =
          load_square<false>(shared.queries, first_query + kStripQueries * strip, dimension);
    }
#pragma unroll
    for (int step = 0; step < kTileKeys / 16; ++step) {
      const uint4 keys = load_square<false>(shared.keys, 16 * step, dimension);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        multiply_add(strips[strip].scores[2 * step], queries[strip], {keys.x, keys.z});
        multiply_add(strips[strip].scores[2 * step + 1], queries[strip], {keys.y, keys.w});
      }
    }
  }
}

template <int kHeadSize, int kStrips>
__device__ void add_values(const Shared<kHeadSize, kStrips>& shared,
                           Strip<kHeadSize, kTileKeys> (&strips)[kStrips]) {
#pragma unroll
  for (int step = 0; step < kTileKeys / 16; ++step) {
#pragma unroll
    for (int index = 0; index < kHeadSize / 8; index += 2) {
      const uint4 values = load_square<true>(shared.values, 16 * step, 8 * index);
#pragma unroll
      for (Strip<kHeadSize, kTileKeys>& strip : strips) {
        multiply_add(strip.outputs[index], strip.weights(step), {values.x, values.y});
        multiply_add(strip.outputs[index + 1], strip.weights(step), {values.z, values.w});
      }
    }
  }
}

template <int kHeadSize, int kStrips>
__global__ void __launch_bounds__(kThreads)
    segment_attention_kernel(EncoderSpec spec,
                             const __grid_constant__ SegmentAttentionArguments arguments) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<kHeadSize, kStrips>*>(memory);
  take_turn();
  const SegmentTile tile =
      find_segment_tile(arguments.segments, Shared<kHeadSize, kStrips>::kTileQueries, blockIdx.x);
  if (tile.first_query >= tile.end) {
    return;
  }
  const int column = blockIdx.y * spec.head_size;
  const auto load = [&](int part, int first, auto& target) {
    load_heads(arguments.qkv, part * spec.heads * spec.head_size + column, spec.head_size, first,
               tile.end, target);
  };
  load(0, tile.first_query, shared.queries);
  load(1, tile.begin, shared.keys);

  const int own_query = warp_index() * kStrips * kStripQueries;
  const bool has_queries = tile.first_query + own_query < tile.end;
  Strip<kHeadSize, kTileKeys> strips[kStrips];
  for (int first = tile.begin; first < tile.end; first += kTileKeys) {
    await_copies<0>();
    __syncthreads();
    load(2, first, shared.values);
    score_keys(shared, own_query, strips);
    await_copies<0>();
    __syncthreads();
    if (first + kTileKeys < tile.end) {
      load(1, first + kTileKeys, shared.keys);
    }
    if (has_queries) {
#pragma unroll
      for (Strip<kHeadSize, kTileKeys>& strip : strips) {
        strip.weigh(spec.scale * kLog2E, tile.end - first);
      }
      add_values(shared, strips);
    }
  }
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    strips[strip].store(arguments.output, column, spec.head_size,
                        tile.first_query + own_query + kStripQueries * strip, tile.end);
  }
}

template <int kHeadSize, int kStrips>
void attend(const Queue& queue, const EncoderSpec& spec,
            const SegmentAttentionArguments& arguments) {
  using Memory = Shared<kHeadSize, kStrips>;
  const int tiles = arguments.qkv.rows / Memory::kTileQueries + arguments.segments.count;
  const Grid grid{.blocks = dim3(tiles, spec.heads),
                  .threads = kThreads,
                  .shared_bytes = sizeof(Memory),
                  .shares_multiprocessor = false};
  launch(queue, segment_attention_kernel<kHeadSize, kStrips>, grid, spec, arguments);
}

}  // namespace

// Two strips of the largest heads would not fit in the registers.
void attend_segments(const Queue& queue, const EncoderSpec& spec,
                     const SegmentAttentionArguments& arguments) {
  const bool are_long = arguments.qkv.rows >= kLongSegmentTokens * arguments.segments.count;
  const auto kernel = spec.head_size <= 32   ? attend<32, 1>
                      : spec.head_size <= 64 ? (are_long ? attend<64, 2> : attend<64, 1>)
                      : spec.head_size <= 80 ? (are_long ? attend<80, 2> : attend<80, 1>)
                                             : attend<kMaxSegmentHeadSize, 1>;
  kernel(queue, spec, arguments);
}

}  // namespace sapwood::cuda
