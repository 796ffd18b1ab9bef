// What the kernels of attention within segments share: finding a block's queries, and the softmax.
#pragma once

#include "backend/cuda/kernels/primitives.cuh"
#include "ops/encoder.h"

namespace sapwood::cuda {

inline constexpr int kStripQueries = 16;

struct SegmentTile {
  int begin;  // of its segment
  int end;
  int first_query;  // not below `end` for a spare tile
};

// Each segment is given one tile more than it may need, so that a block finds its own with no plan.
__device__ inline SegmentTile find_segment_tile(const Segments& segments, int tile_queries,
                                                int number) {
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

// The running softmax of 16 queries, in the layout of the matrix instruction: lane (g, t) has
// queries g and g + 8, and element [i][2h + e] of a tile is query g + 8h at column 8i + 2t + e.
template <int kHeadSize, int kTileKeys>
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

}  // namespace sapwood::cuda
