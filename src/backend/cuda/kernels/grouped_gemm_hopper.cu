// Grouped products on Hopper. Full tiles are bound by the tensor cores. These are fast enough that
// nearly empty tiles are still bound by reading the weights.
//
// Work: persistent blocks take tiles of up to 128 rows by 256 weight rows. Each of two warpgroups
// has 64 of the rows, and sits out a tile that has none for it.
//
// Memory: one thread feeds a ring through the copy engine, and runs ahead into the next tile during
// an epilogue. It copies only those boxes of the input that hold rows of the tile.
#include <algorithm>

#include "backend/cuda/kernels/hopper.cuh"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/moe.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kThreads = 3 * kWarpgroupSize;
constexpr int kRows = kHopperTile.rows;
constexpr int kWeightRows = kHopperTile.weight_rows;
constexpr int kHalfRows = kWeightRows / 2;

struct Stage {
  Panel<kRows> input;
  Panel<kWeightRows> weights;
};
using Stages = Ring<Stage, 4>;

struct Operands {
  CUtensorMap input;
  CUtensorMap weights;
  int box_rows;  // of the input
  int column_tiles;
};

#ifdef SAPWOOD_HOPPER

constexpr int kHalfFragments = kHalfRows / 8;
using Sums = float[2 * kHalfFragments][4];

__device__ void produce(Stages& ring, unsigned& use, const GroupedProduct& product,
                        const Operands& operands, const OutputTile& tile) {
  const int input_bytes = round_up(tile.rows, operands.box_rows) * sizeof(Panel<1>);
  for (int column = 0; column < product.inputs(); column += kPanelColumns, ++use) {
    Stage& stage = ring.await_empty(use);
    Barrier& filled = ring.fill_of(use);
    filled.arrive_expecting(input_bytes + sizeof(stage.weights));
    for (int half = 0; half < 2; ++half) {
      copy_box(stage.weights.vectors[half * kHalfRows], operands.weights,
               tile.weight_row(product, {kRows, kWeightRows}, half), column, filled);
    }
    for (int row = 0; row < tile.rows; row += operands.box_rows) {
      copy_box(stage.input.vectors[row], operands.input, tile.first_row + row, column, filled);
    }
  }
}

__device__ void release(Stages& ring, unsigned use) {
  if (threadIdx.x % kWarpgroupSize == 0) {
    ring.drain_of(use).arrive();
  }
}

__device__ void consume(Stages& ring, unsigned& use, int steps, int first_row, Sums& sums) {
  __builtin_assume(steps > 0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ++use) {
    const Stage& stage = ring.await_full(use);
    const uint64_t input = describe_operand(stage.input.vectors[first_row]);
    const uint64_t weights = describe_operand(&stage.weights);
    begin_products();
#pragma unroll
    for (int part = 0; part < kPanelColumns / 16; ++part) {
      multiply_panels(sums, input + part * kNextColumns, weights + part * kNextColumns,
                      step > 0 || part > 0);
    }
    commit_products();
    await_products<1>();
    if (step > 0) {
      release(ring, use - 1);
    }
  }
  await_products<0>();
  pin(sums);
  release(ring, use - 1);
}

// All warps of the warpgroup keep pace, because one that fell two phases behind would never wake.
__device__ void sit_out(Stages& ring, unsigned& use, int steps, int warpgroup) {
  for (int step = 0; step < steps; ++step, ++use) {
    ring.await_full(use);
    asm volatile("bar.sync %0, %1;" ::"r"(warpgroup), "n"(kWarpgroupSize) : "memory");
    release(ring, use);
  }
}

// Four lanes each hold a word of four fragments. Returns all words of fragment `lane % 4`.
__device__ uint4 transpose_quad(uint4 words) {
  const auto trade = [](uint32_t& low, uint32_t& high, int bit) {
    const bool upper = (lane_index() & bit) != 0;
    const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? low : high, bit);
    low = upper ? received : low;
    high = upper ? high : received;
  };
  trade(words.x, words.y, 1);
  trade(words.z, words.w, 1);
  trade(words.x, words.z, 2);
  trade(words.y, words.w, 2);
  return words;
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
  Stages& ring = *reinterpret_cast<Stages*>(memory);
  if (threadIdx.x == 0) {
    ring.reset(2);
  }
  __syncthreads();
  take_turn();
  const int row_tiles = __shfl_sync(kAllLanes, *product.sorted.tile_count, 0);
  const int items = row_tiles * operands.column_tiles;
  const auto tile_of = [&](int item) {
    return find_tile(product, {kRows, kWeightRows}, row_tiles, item);
  };
  unsigned use = 0;
  if (const int warpgroup = warpgroup_index(); warpgroup == 0) {
    become_producer();
    for (int item = blockIdx.x; threadIdx.x == 0 && item < items; item += gridDim.x) {
      produce(ring, use, product, operands, tile_of(item));
    }
  } else {
    become_consumer();
    const int steps = ceil_div(product.inputs(), kPanelColumns);
    const int first_row = 64 * (warpgroup - 1);
    for (int item = blockIdx.x; item < items; item += gridDim.x) {
      const OutputTile tile = tile_of(item);
      if (__shfl_sync(kAllLanes, tile.rows, 0) <= first_row) {
        sit_out(ring, use, steps, warpgroup);
        continue;
      }
      Sums sums;
      consume(ring, use, steps, first_row, sums);
      finish(product, tile, first_row + warp_index() % 4 * 16, sums);
    }
  }
#endif
}

}  // namespace

void hopper_grouped_gemm(const Queue& queue, const GroupedProduct& product) {
  const auto map_of = [](const Tensor& matrix, int box_rows) {
    return make_tensor_map(matrix.data, matrix.rows, matrix.columns, matrix.stride, box_rows);
  };
  const int box_rows = product.sorted.pairs > 32 * product.sorted.experts ? 64 : 16;
  const Operands operands{map_of(product.input, box_rows), map_of(product.weights, kHalfRows),
                          box_rows, ceil_div(product.outputs, kHopperTile.outputs(product))};
  const int blocks =
      std::min(product.sorted.max_tiles() * operands.column_tiles, queue.multiprocessors);
  launch(queue, hopper_grouped_gemm_kernel, {dim3(blocks), kThreads, sizeof(Stages)}, product,
         operands);
}

}  // namespace sapwood::cuda
