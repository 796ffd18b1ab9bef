// Grouped products on any GPU. Small tiles are bound by reading the weights, and large ones by the
// tensor cores.
//
// Work: a block for each tile that there could be; those beyond the count end at once. A warp takes
// 32 rows, and the same share of both halves of the weight rows.
//
// Memory: a ring of stages, each with 64 columns of both operands.
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/moe.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kStageColumns = 64;
constexpr int kRowVectors = kStageColumns / 8;
constexpr int kWarpRows = 32;

template <int kRows>
struct Operand {
  uint4 vectors[kRows][kRowVectors];

  // Two rows that one access reads together lie in different halves of the banks.
  __device__ uint4& at(int row, int vector) { return vectors[row][vector ^ (row % 2 * 4)]; }

  // Rows from `first_row` on, with zeros from `end_row` on.
  template <int kThreads>
  __device__ void load(const Tensor& source, int first_row, int end_row, int first_column) {
    const int vector = threadIdx.x % kRowVectors;
    const int column = first_column + 8 * vector;
#pragma unroll
    for (int base = 0; base < kRows; base += kThreads / kRowVectors) {
      const int row = base + threadIdx.x / kRowVectors;
      const bool present = first_row + row < end_row && column < source.columns;
      const int64_t offset = present ? (first_row + row) * source.stride + column : 0;
      asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(
                       shared_address(&at(row, vector))),
                   "l"(static_cast<const Bf16*>(source.data) + offset), "r"(present ? 16 : 0)
                   : "memory");
    }
  }
};

template <int kRows, int kWeightRows, int kColumnWarps, int kStageCount>
struct Tiling {
  static constexpr int kStages = kStageCount;
  static constexpr int kThreads = kRows / kWarpRows * kColumnWarps * kWarpSize;
  static constexpr int kHalfRows = kWeightRows / 2;
  static constexpr int kFragments = kHalfRows / kColumnWarps / 8;  // of a warp, in each half

  struct Stage {
    Operand<kRows> input;
    Operand<kHalfRows> weights[2];
  };
  using Sums = float[kWarpRows / 16][2][kFragments][4];

  __device__ static TileSize size() { return {kRows, kWeightRows}; }
  __device__ static int warp_row() { return warp_index() / kColumnWarps * kWarpRows; }
  __device__ static int warp_column() { return warp_index() % kColumnWarps * kFragments * 8; }
};

using SmallTiling = Tiling<kSmallTile.rows, kSmallTile.weight_rows, 4, 4>;
using LargeTiling = Tiling<kLargeTile.rows, kLargeTile.weight_rows, 2, 3>;

template <class T>
__device__ void multiply_stage(typename T::Stage& stage, typename T::Sums& sums) {
  const int group = lane_index() / 4;
#pragma unroll
  for (int first = 0; first < kRowVectors; first += 4) {
    const int vector = first + lane_index() % 4;
    uint4 inputs[kWarpRows / 8];
#pragma unroll
    for (int index = 0; index < kWarpRows / 8; ++index) {
      inputs[index] = stage.input.at(T::warp_row() + 8 * index + group, vector);
    }
#pragma unroll
    for (int index = 0; index < 2 * T::kFragments; ++index) {
      const int half = index / T::kFragments;
      const int fragment = index % T::kFragments;
      const uint4 weight = stage.weights[half].at(T::warp_column() + 8 * fragment + group, vector);
#pragma unroll
      for (int part = 0; part < kWarpRows / 16; ++part) {
        const uint4 top = inputs[2 * part];
        const uint4 bottom = inputs[2 * part + 1];
        float(&own)[4] = sums[part][half][fragment];
        multiply_add(own, {top.x, bottom.x, top.y, bottom.y}, {weight.x, weight.y});
        multiply_add(own, {top.z, bottom.z, top.w, bottom.w}, {weight.z, weight.w});
      }
    }
  }
}

template <class T>
__device__ void finish(const GroupedProduct& product, const OutputTile& tile,
                       typename T::Sums& sums) {
#pragma unroll
  for (int index = 0; index < kWarpRows / 16 * T::kFragments; ++index) {
    const int part = index / T::kFragments;
    const int start = T::warp_column() + index % T::kFragments * 8;
    float(&first)[4] = sums[part][0][index % T::kFragments];
    float(&second)[4] = sums[part][1][index % T::kFragments];
    if (product.bias != nullptr) {
      add_bias(first, product, tile.weight_row(product, T::size(), 0) + start);
      add_bias(second, product, tile.weight_row(product, T::size(), 1) + start);
    }
#pragma unroll
    for (int own_row = 0; own_row < 2; ++own_row) {
      const int row = T::warp_row() + 16 * part + 8 * own_row + lane_index() / 4;
      const int column = start + lane_index() % 4 * 2;
      if (product.gated()) {
        store_outputs(product, tile, row, column, gated_outputs(product, first, second, own_row));
      } else {
        store_outputs(product, tile, row, column, ungated_outputs(product, first, own_row));
        store_outputs(product, tile, row, T::kHalfRows + column,
                      ungated_outputs(product, second, own_row));
      }
    }
  }
}

template <class T>
__global__ void __launch_bounds__(T::kThreads)
    grouped_gemm_kernel(const __grid_constant__ GroupedProduct product, int column_tiles) {
  extern __shared__ uint4 memory[];
  auto* ring = reinterpret_cast<typename T::Stage*>(memory);
  take_turn();
  const int row_tiles = *product.sorted.tile_count;
  if (blockIdx.x >= row_tiles * column_tiles) {
    return;
  }
  const OutputTile tile = find_tile(product, T::size(), row_tiles, blockIdx.x);
  const int steps = ceil_div(product.inputs(), kStageColumns);
  const auto load = [&](int step) {
    if (step < steps) {
      auto& [input, weights] = ring[step % T::kStages];
      input.template load<T::kThreads>(product.input, tile.first_row, tile.first_row + tile.rows,
                                       step * kStageColumns);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        weights[half].template load<T::kThreads>(product.weights,
                                                 tile.weight_row(product, T::size(), half),
                                                 product.weights.rows, step * kStageColumns);
      }
    }
    commit_copies();
  };

  for (int step = 0; step < T::kStages - 1; ++step) {
    load(step);
  }
  typename T::Sums sums = {};
  for (int step = 0; step < steps; ++step) {
    await_copies<T::kStages - 2>();
    __syncthreads();
    load(step + T::kStages - 1);
    if (T::warp_row() < tile.rows) {
      multiply_stage<T>(ring[step % T::kStages], sums);
    }
  }
  finish<T>(product, tile, sums);
}

template <class T>
void launch_tiles(const Queue& queue, const GroupedProduct& product, int column_tiles) {
  const Grid grid{dim3(product.sorted.max_tiles() * column_tiles), T::kThreads,
                  T::kStages * sizeof(typename T::Stage)};
  launch(queue, grouped_gemm_kernel<T>, grid, product, column_tiles);
}

}  // namespace

void grouped_gemm(const Queue& queue, const GroupedProduct& product, TileSize size) {
  const int column_tiles = ceil_div(product.outputs, size.outputs(product));
  size == kSmallTile ? launch_tiles<SmallTiling>(queue, product, column_tiles)
                     : launch_tiles<LargeTiling>(queue, product, column_tiles);
}

}  // namespace sapwood::cuda
