// Large gated products on Hopper. Bound by the tensor cores and, at this rate, by the power limit,
// which makes every byte not moved count.
//
// Work: persistent clusters of two blocks take tiles of 256 input rows by 256 weight rows. Each
// block has 128 of the input rows, 64 for each of two warpgroups.
//
// Memory: one thread feeds a ring through the copy engine. It fetches half of the weights for both
// blocks, and runs ahead into the next tile during an epilogue.
#include <algorithm>

#include "backend/cuda/kernels/gate.cuh"
#include "backend/cuda/kernels/gemm_hopper.cuh"
#include "backend/cuda/kernels/gemm_hopper.h"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/tile_order.cuh"

// Other GPUs get an empty kernel, which leaves some member functions unused.
#pragma nv_diag_suppress declared_but_not_referenced

namespace sapwood::cuda {
namespace {

constexpr int kThreads = 3 * kWarpgroupSize;
constexpr int kBlockRows = 128;
constexpr int kTileSize = 256;
constexpr int kStagedColumns = kTileSize / 2;
constexpr int kConsumingWarps = 8;

static_assert(sizeof(PanelStage) == sizeof(Panel<kBlockRows + kTileSize>));

// A warp's 16 rows of bfloat16 output, on their way to stores of whole lines.
struct Staging {
  uint4 vectors[16][kStagedColumns / 8];

  __device__ Bf16* at(int row, int column) {
    return reinterpret_cast<Bf16*>(&vectors[row][column / 8 ^ row % 8]) + column % 8;
  }
};

struct Tiling {
  int row_tiles;
  int column_tiles;

  explicit Tiling(const Product& product)
      : row_tiles(ceil_div(product.input.rows, kTileSize)),
        column_tiles(ceil_div(product.weights.rows, kTileSize)) {}

  constexpr int count() const { return row_tiles * column_tiles; }

  // The first input row and the first weight row.
  __device__ int2 corner(int tile) const {
    const auto [row_tile, column_tile] = place_in_strips(tile, row_tiles, column_tiles, 8);
    return {row_tile * kTileSize, column_tile * kTileSize};
  }
};

#ifdef SAPWOOD_HOPPER

using Sums = float[kTileSize / 8][4];

__device__ void flush(Staging& staging, const Tensor& output, int first_row, int first_column) {
  __syncwarp();
  const int column = lane_index() % 16 * 8;
#pragma unroll
  for (int pair = 0; pair < 16; pair += 2) {
    const int row = pair + lane_index() / 16;
    if (first_row + row < output.rows && first_column + column < output.columns) {
      Bf16* target = static_cast<Bf16*>(output.data) + (first_row + row) * output.stride;
      vector_at<uint4>(target + first_column + column) = vector_at<uint4>(staging.at(row, column));
    }
  }
  __syncwarp();
}

template <Gate kGate>
__device__ void store_gated(const Sums& sums, const Tensor& output, int2 corner, Staging& staging) {
#pragma unroll
  for (int index = 0; index < kTileSize / 8; ++index) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float value = apply_gate(kGate, sums[index][2 * half], sums[index][2 * half + 1]);
      *staging.at(lane_index() / 4 + 8 * half, 4 * index + lane_index() % 4) =
          __float2bfloat16(value);
    }
  }
  flush(staging, output, corner.x, corner.y / 2);
}

#endif

__global__ void __launch_bounds__(kThreads, 1)
    hopper_gemm_kernel(const __grid_constant__ Product product, Tiling tiling,
                       const __grid_constant__ CUtensorMap input_map,
                       const __grid_constant__ CUtensorMap weight_map) {
#ifdef SAPWOOD_HOPPER
  extern __shared__ __align__(kPanelAlignment) uint4 memory[];
  Pipeline pipeline(memory, panel_pipeline(), true);
  auto* staging = reinterpret_cast<Staging*>(memory + panel_pipeline().bytes() / sizeof(uint4));
  const int block_row = blockIdx.x % 2 * kBlockRows;
  const int steps = ceil_div(product.weights.columns, kPanelColumns);
  pipeline.open(kConsumingWarps);
  take_turn();
  if (const int warpgroup = warpgroup_index(); warpgroup == 0) {
    become_producer();
    for (int tile = blockIdx.x / 2; threadIdx.x == 0 && tile < tiling.count();
         tile += gridDim.x / 2) {
      const int2 corner = tiling.corner(tile);
      for (int step = 0; step < steps; ++step, pipeline.advance()) {
        auto& stage = *reinterpret_cast<PanelStage*>(pipeline.await_empty(sizeof(PanelStage)));
        Barrier& filled = pipeline.filled();
        copy_box(&stage.input, input_map, corner.x + block_row, step * kPanelColumns, filled);
        copy_box_to_both(stage.weights.vectors[block_row], weight_map, corner.y + block_row,
                         step * kPanelColumns, filled);
      }
    }
    pipeline.close();
  } else {
    become_consumer();
    const int warp = warp_index() - 4;
    for (int tile = blockIdx.x / 2; tile < tiling.count(); tile += gridDim.x / 2) {
      Sums sums;
      sum_panels(pipeline, steps, 64 * (warpgroup - 1), sums);
      const int2 corner = tiling.corner(tile);
      const int2 own_corner{corner.x + block_row + 16 * warp, corner.y};
      if (product.gate == Gate::kSilu) {
        store_gated<Gate::kSilu>(sums, product.output, own_corner, staging[warp]);
      } else {
        store_gated<Gate::kGeluTanh>(sums, product.output, own_corner, staging[warp]);
      }
    }
    pipeline.close();
  }
#endif
}

}  // namespace

bool hopper_gemm_wins(const Queue& queue, const Product& product) {
  const Tensor& output = product.output;
  if (queue.generation != 9 || product.gate == Gate::kNone || output.dtype != DType::kBF16) {
    return false;
  }
  const int slots = round_up(Tiling(product).count(), queue.multiprocessors / 2);
  const double filled = static_cast<double>(output.rows) * product.weights.rows /
                        (static_cast<double>(slots) * kTileSize * kTileSize);
  return filled >= 0.85;
}

void hopper_gemm(const Queue& queue, const Product& product) {
  const Tiling tiling(product);
  const Grid grid{
      .blocks = dim3(2 * std::min(tiling.count(), queue.multiprocessors / 2)),
      .threads = kThreads,
      .shared_bytes = panel_pipeline().bytes() + kConsumingWarps * sizeof(Staging),
      .cluster_blocks = 2,
  };
  launch(queue, hopper_gemm_kernel, grid, product, tiling,
         make_tensor_map(product.input, kBlockRows), make_tensor_map(product.weights, kBlockRows));
}

}  // namespace sapwood::cuda
