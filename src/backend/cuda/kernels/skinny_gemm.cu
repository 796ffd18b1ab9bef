// For more input rows than fit in shared memory beside a ring. Bound by reading the weights once.
//
// Work: as in weight_stream.cuh, in groups of 8 tiles. Warps meet at the end of a group, to sum one
// tile each.
//
// Memory: the ring fills while the kernel ahead is still running. The input passes through it too,
// as further tiles ahead of each stage of a group, since a plain load would wait behind all of the
// ring. A warp then holds its 128 columns of all input rows in registers.
#include <algorithm>

#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/product.cuh"
#include "backend/cuda/kernels/skinny_gemm.h"
#include "backend/cuda/kernels/weight_stream.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kGroupTiles = kWarps;
constexpr int kSlabRows = 16;  // of the input, in one matrix instruction
constexpr int kLaneVectors = kRowVectors / 4;

// What the warps have summed for one slab, each as the matrix instruction left it.
using Shares = float4[kGroupTiles][kWarps][kWarpSize];

// Walks a warp over the stages of its block: for each group and each run of columns, kInputTiles of
// the input and then the group's weights.
template <int kInputTiles>
class StageStream {
 public:
  __device__ StageStream(const Product& product, const TileRun& run)
      : product_(product), group_row_(run.first_tile * kTileRows), end_row_(run.end_row) {}

  __device__ void load_next(WarpStage& target, bool takes_inputs, bool takes_weights) {
    const bool is_input = offset_ < 0;
    if (group_row_ < end_row_ && (is_input ? takes_inputs : takes_weights)) {
      const Tensor matrix{.data = is_input ? product_.input.data : product_.weights.data,
                          .columns = product_.weights.columns,
                          .stride = is_input ? product_.input.stride : product_.weights.stride};
      target.load(matrix, offset_ + (is_input ? -kStart : group_row_),
                  is_input ? product_.input.rows : end_row_, column_,
                  is_input ? usual_policy() : read_once_policy());
    }
    commit_copies();
    advance();
  }

 private:
  static constexpr int kStart = -kInputTiles * kTileRows;

  __device__ void advance() {
    offset_ += kTileRows;
    if (offset_ < min(kGroupTiles * kTileRows, end_row_ - group_row_)) {
      return;
    }
    offset_ = kStart;
    column_ += kStageColumns;
    if (column_ >= product_.weights.columns) {
      column_ = 0;
      group_row_ += kGroupTiles * kTileRows;
    }
  }

  const Product& product_;
  int group_row_;
  int end_row_;
  int offset_ = kStart;  // in rows of the group
  int column_ = 0;
};

// Lane (g, t) gets row g of a stage, and of that every fourth vector from t on.
using LaneVectors = uint4[kLaneVectors];

template <int kInputTiles, int kStages>
class StageRing {
 public:
  // Awaits the kernel ahead once the first weights are on their way.
  __device__ StageRing(Stage* stages, const Product& product, const TileRun& run)
      : stages_(stages), stream_(product, run) {
    StageStream<kInputTiles> first_weights = stream_;
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) {
      first_weights.load_next(stages[stage][warp_index()], false, true);
    }
    await_inputs();
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) {
      stream_.load_next(stages[stage][warp_index()], true, false);
    }
  }

  __device__ void take(LaneVectors& vectors) {
    WarpStage& stage = stages_[next_][warp_index()];
    await_copies<kStages - 1>();
    __syncwarp();
#pragma unroll
    for (int index = 0; index < kLaneVectors; ++index) {
      vectors[index] = stage.at(lane_index() / 4, 4 * index + lane_index() % 4);
    }
    __syncwarp();
    stream_.load_next(stage, true, true);
    next_ = next_ + 1 == kStages ? 0 : next_ + 1;
  }

 private:
  Stage* stages_;
  StageStream<kInputTiles> stream_;
  int next_ = 0;
};

__device__ void finish_slab(const Product& product, const float (&sums)[kGroupTiles][4],
                            int first_row, int first_tile, int end_row, Shares& shares) {
  __syncthreads();
#pragma unroll
  for (int tile = 0; tile < kGroupTiles; ++tile) {
    const float(&own)[4] = sums[tile];
    shares[tile][warp_index()][lane_index()] = {own[0], own[1], own[2], own[3]};
  }
  __syncthreads();
  float4 total{};
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    total = total + shares[warp_index()][warp][lane_index()];
  }
  const int row = first_row + lane_index() / 4;
  const int column = (first_tile + warp_index()) * kTileRows + lane_index() % 4 * 2;
  if (column < end_row && row < product.input.rows) {
    store_pair(product, row, column, {total.x, total.y});
  }
  if (column < end_row && row + 8 < product.input.rows) {
    store_pair(product, row + 8, column, {total.z, total.w});
  }
}

template <int kSlabs, int kStages>
__global__ void __maxnreg__(kSlabs == 1 ? 128 : 192)
    skinny_gemm_kernel(const __grid_constant__ Product product) {
  extern __shared__ uint4 memory[];
  Shares& shares = *reinterpret_cast<Shares*>(memory);
  const TileRun run(product.weights);
  release_successor();
  StageRing<2 * kSlabs, kStages> ring(reinterpret_cast<Stage*>(&shares + 1), product, run);
  for (int done = 0; done < run.tiles; done += kGroupTiles) {
    float sums[kSlabs][kGroupTiles][4] = {};
    for (int column = 0; column < product.weights.columns; column += kStageColumns) {
      LaneVectors inputs[kSlabs][2];
#pragma unroll
      for (int tile = 0; tile < 2 * kSlabs; ++tile) {
        ring.take(inputs[tile / 2][tile % 2]);
      }
#pragma unroll
      for (int tile = 0; tile < kGroupTiles && done + tile < run.tiles; ++tile) {
        LaneVectors weights;
        ring.take(weights);
#pragma unroll
        for (int index = 0; index < kLaneVectors * kSlabs; ++index) {
          const auto& [upper, lower] = inputs[index % kSlabs];
          const int vector = index / kSlabs;
          multiply_vectors(sums[index % kSlabs][tile], upper[vector], lower[vector],
                           weights[vector]);
        }
      }
    }
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      finish_slab(product, sums[slab], slab * kSlabRows, run.first_tile + done, run.end_row,
                  shares);
    }
  }
}

template <int kStages>
bool try_launch(const Queue& queue, const Product& product) {
  static_assert(kMaxSkinnyRows == 2 * kSlabRows);
  const bool is_short = product.input.rows <= kSlabRows;
  const StreamShape shape(queue, product.weights);
  const int input_tiles = (is_short ? 2 : 4) * ceil_div(shape.tiles, kGroupTiles);
  const int ring_stages = std::min(kStages, (input_tiles + shape.tiles) * shape.tile_stages);
  const Grid grid{dim3(shape.blocks), kThreads,
                  static_cast<int>(ring_stages * sizeof(Stage) + sizeof(Shares))};
  if (grid.shared_bytes > queue.max_shared_bytes) {
    return false;
  }
  launch(queue, is_short ? skinny_gemm_kernel<1, kStages> : skinny_gemm_kernel<2, kStages>, grid,
         product);
  return true;
}

}  // namespace

void skinny_gemm(const Queue& queue, const Product& product) {
  SAPWOOD_CHECK((wants_deep_ring(product.weights) && try_launch<11>(queue, product)) ||
                try_launch<8>(queue, product) || try_launch<4>(queue, product));
}

}  // namespace sapwood::cuda
