// Flash attention within segments, in both directions and with no cache. Bound by the warp-wide
// matrix instruction, and for small heads by the exponentials.
//
// Work: a block takes one head of a tile of one segment's queries through all of the segment's
// keys. Each of its four warps has one strip of 16 queries, or two where segments are long, which
// halves the reads of shared memory for each product. Memory: a tile each of queries, keys and
// values in shared memory, with heads padded by zeros to a multiple of 16. Keys load while values
// are in use, and values while keys are.
#include "backend/cuda/kernels/encoder.h"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/load_matrices.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kStripQueries = 16;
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

struct Tile {
  int begin;  // of its segment
  int end;
  int first_query;  // not below `end` for a spare tile
};

// Each segment is given one tile more than it may need, so that a block finds its own with no plan.
__device__ Tile find_tile(const Segments& segments, int tile_queries, int number) {
  const auto first_tile_of = [&](int index) {
    return segments.starts[index] / tile_queries + index;
  };
  int begun = 0;
#pragma unroll 4
  for (int index = lane_index(); index < segments.count; index += kWarpSize) {
    begun += first_tile_of(index) <= number;
  }
  const int found = __reduce_add_sync(kAllLanes, begun) - 1;
  const int begin = segments.starts[found];
  return {begin, segments.starts[found + 1],
          begin + (number - first_tile_of(found)) * tile_queries};
}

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

// The running softmax of 16 queries, in the layout of the matrix instruction: lane (g, t) has
// queries g and g + 8, and element [i][2h + e] of a tile is query g + 8h at column 8i + 2t + e.
template <int kHeadSize>
struct Strip {
  float scores[kTileKeys / 8][4];
  float outputs[kHeadSize / 8][4] = {};
  float peaks[2] = {-INFINITY, -INFINITY};
  float masses[2] = {};  // of this lane's columns

  // Turns the first `keys` scores of each query into weights, and the rest into zeros.
  __device__ void weigh(float sharpness, int keys) {
    if (keys < kTileKeys) {
      for_each(scores, [&](float& score, int, int column) {
        score = column + lane_index() % 4 * 2 < keys ? score : -INFINITY;
      });
    }
    float tops[2] = {-INFINITY, -INFINITY};
    for_each(scores, [&](float& score, int half, int) { tops[half] = fmaxf(tops[half], score); });
    float decay[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float peak = fmaxf(peaks[half], warp_reduce<1, 4>(tops[half], Max{}) * sharpness);
      decay[half] = fast_exp2(peaks[half] - peak);
      peaks[half] = peak;
      masses[half] *= decay[half];
    }
    for_each(scores, [&](float& score, int half, int) {
      score = fast_exp2(fmaf(score, sharpness, -peaks[half]));
      masses[half] += score;
    });
    for_each(outputs, [&](float& output, int half, int) { output *= decay[half]; });
  }

  // The weights of keys 16 * step on, as the left operand of a product with the values.
  __device__ uint4 weights(int step) const {
    const float(&left)[4] = scores[2 * step];
    const float(&right)[4] = scores[2 * step + 1];
    return {pack_pair(left[0], left[1]), pack_pair(left[2], left[3]), pack_pair(right[0], right[1]),
            pack_pair(right[2], right[3])};
  }

  __device__ void store(const Tensor& output, int column, int head_size, int first, int end) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float factor = __fdividef(1, warp_reduce<1, 4>(masses[half], Sum{}));
      const int row = first + lane_index() / 4 + 8 * half;
      Bf16* head = row_of<Bf16>(output, row) + column + lane_index() % 4 * 2;
#pragma unroll
      for (int index = 0; index < kHeadSize / 8; ++index) {
        if (row < end && 8 * index < head_size) {
          vector_at<uint32_t>(head + 8 * index) =
              pack_pair(outputs[index][2 * half] * factor, outputs[index][2 * half + 1] * factor);
        }
      }
    }
  }

  // Calls visit(element, half, column less the lane's 2t).
  template <int kCount, class Visit>
  __device__ static void for_each(float (&tile)[kCount][4], Visit visit) {
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
#pragma unroll
      for (int element = 0; element < 4; ++element) {
        visit(tile[index][element], element / 2, 8 * index + element % 2);
      }
    }
  }
};

// The 16 x 16 values of a tile from this row and column on.
template <bool kTransposed, class Head>
__device__ uint4 load_square(const Head* tile, int row, int column) {
  return load_matrices<kTransposed>(&tile[row + lane_index() % 16][column + lane_index() / 16 * 8]);
}

template <int kHeadSize, int kStrips>
__device__ void score_keys(const Shared<kHeadSize, kStrips>& shared, int first_query,
                           Strip<kHeadSize> (&strips)[kStrips]) {
#pragma unroll
  for (Strip<kHeadSize>& strip : strips) {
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
                           Strip<kHeadSize> (&strips)[kStrips]) {
#pragma unroll
  for (int step = 0; step < kTileKeys / 16; ++step) {
#pragma unroll
    for (int index = 0; index < kHeadSize / 8; index += 2) {
      const uint4 values = load_square<true>(shared.values, 16 * step, 8 * index);
#pragma unroll
      for (Strip<kHeadSize>& strip : strips) {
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
  const Tile tile =
      find_tile(arguments.segments, Shared<kHeadSize, kStrips>::kTileQueries, blockIdx.x);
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
  Strip<kHeadSize> strips[kStrips];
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
      for (Strip<kHeadSize>& strip : strips) {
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
  launch(queue, segment_attention_kernel<kHeadSize, kStrips>,
         {dim3(tiles, spec.heads), kThreads, sizeof(Memory), false}, spec, arguments);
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
