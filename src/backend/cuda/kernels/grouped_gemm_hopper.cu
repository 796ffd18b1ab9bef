// Grouped products on Hopper. Full tiles are bound by the tensor cores. These are fast enough that
// nearly empty tiles are still bound by reading the weights.
//
// Work: persistent blocks take tiles of up to 128 rows by 256 weight rows. Each of two warpgroups
// has 64 of the rows, and sits out a tile that has none for it.
//
// Memory: one thread feeds a ring through the copy engine, and runs ahead into the next tile during
// an epilogue. It copies only those boxes of the input that hold rows of the tile.
#include <algorithm>

#include "backend/cuda/kernels/gemm_hopper.cuh"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/moe.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kThreads = 3 * kWarpgroupSize;
constexpr int kRows = kHopperTile.rows;
constexpr int kWeightRows = kHopperTile.weight_rows;
constexpr int kHalfRows = kWeightRows / 2;

static_assert(sizeof(PanelStage) == sizeof(Panel<kRows + kWeightRows>));

struct Operands {
  CUtensorMap input;
  CUtensorMap weights;
  int box_rows;  // of the input
  int column_tiles;
};

#ifdef SAPWOOD_HOPPER

constexpr int kHalfFragments = kHalfRows / 8;
using Sums = float[2 * kHalfFragments][4];

__device__ void produce(Pipeline& pipeline, const GroupedProduct& product, const Operands& operands,
                        const OutputTile& tile) {
  const int input_bytes = round_up(tile.rows, operands.box_rows) * sizeof(Panel<1>);
  for (int column = 0; column < product.inputs(); column += kPanelColumns, pipeline.advance()) {
    auto& stage = *reinterpret_cast<PanelStage*>(
        pipeline.await_empty(input_bytes + sizeof(PanelStage::weights)));
    Barrier& filled = pipeline.filled();
    for (int half = 0; half < 2; ++half) {
      copy_box(stage.weights.vectors[half * kHalfRows], operands.weights,
               tile.weight_row(product, {kRows, kWeightRows}, half), column, filled);
    }
    for (int row = 0; row < tile.rows; row += operands.box_rows) {
      copy_box(stage.input.vectors[row], operands.input, tile.first_row + row, column, filled);
    }
  }
}

template <int kFragments, class Outputs>
__device__ void store_fragments(const GroupedProduct& product, const OutputTile& tile, int warp_row,
                                Outputs outputs) {
#pragma unroll
  for (int first = 0; first < kFragments; first += 4) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint4 words = transpose_quad({outputs(first, row), outputs(first + 1, row),
                                          outputs(first + 2, row), outputs(first + 3, row)});
      store_outputs(product, tile, warp_row + 8 * row + lane_index() / 4,
                    8 * (first + lane_index() % 4), words);
    }
  }
}

__device__ void finish(const GroupedProduct& product, const OutputTile& tile, int warp_row,
                       Sums& sums) {
  if (product.bias != nullptr) {
#pragma unroll
    for (int index = 0; index < 2 * kHalfFragments; ++index) {
      const int start = tile.weight_row(product, {kRows, kWeightRows}, index / kHalfFragments);
      add_bias(sums[index], product, start + index % kHalfFragments * 8);
    }
  }
  if (product.gated()) {
    store_fragments<kHalfFragments>(product, tile, warp_row, [&](int index, int row) {
      return gated_outputs(product, sums[index], sums[kHalfFragments + index], row);
    });
  } else {
    store_fragments<2 * kHalfFragments>(product, tile, warp_row, [&](int index, int row) {
      return ungated_outputs(product, sums[index], row);
    });
  }
}

#endif

__global__ void __launch_bounds__(kThreads, 1)
    hopper_grouped_gemm_kernel(const __grid_constant__ GroupedProduct product,
                               const __grid_constant__ Operands operands) {
#ifdef SAPWOOD_HOPPER
  extern __shared__ __align__(kPanelAlignment) uint4 memory[];
  Pipeline pipeline(memory, panel_pipeline(), false);
  pipeline.open(2 * kWarpgroupSize / kWarpSize);
  take_turn();
  const int row_tiles = __shfl_sync(kAllLanes, *product.sorted.tile_count, 0);
  const int items = row_tiles * operands.column_tiles;
  const auto tile_of = [&](int item) {
    return find_tile(product, {kRows, kWeightRows}, row_tiles, item);
  };
  if (const int warpgroup = warpgroup_index(); warpgroup == 0) {
    become_producer();
    for (int item = blockIdx.x; threadIdx.x == 0 && item < items; item += gridDim.x) {
      produce(pipeline, product, operands, tile_of(item));
    }
  } else {
    become_consumer();
    const int steps = ceil_div(product.inputs(), kPanelColumns);
    const int first_row = 64 * (warpgroup - 1);
    for (int item = blockIdx.x; item < items; item += gridDim.x) {
      const OutputTile tile = tile_of(item);
      if (__shfl_sync(kAllLanes, tile.rows, 0) <= first_row) {
        pipeline.sit_out(steps);
        continue;
      }
      Sums sums;
      sum_panels(pipeline, steps, first_row, sums);
      finish(product, tile, first_row + warp_index() % 4 * 16, sums);
    }
  }
#endif
}

}  // namespace

void hopper_grouped_gemm(const Queue& queue, const GroupedProduct& product) {
  const int box_rows = product.sorted.pairs > 32 * product.sorted.held.choices() ? 64 : 16;
  const Operands operands{make_tensor_map(product.input, box_rows),
                          make_tensor_map(product.weights, kHalfRows), box_rows,
                          ceil_div(product.outputs, kHopperTile.outputs(product))};
  const int blocks =
      std::min(product.sorted.max_tiles() * operands.column_tiles, queue.multiprocessors);
  launch(queue, hopper_grouped_gemm_kernel, {dim3(blocks), kThreads, panel_pipeline().bytes()},
         product, operands);
}

}  // namespace sapwood::cuda
