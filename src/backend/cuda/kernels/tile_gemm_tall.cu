// Dense products of many bfloat16 rows with tiles on Hopper. Bound by the tensor cores, and by the
// power limit, so each weight is decoded only once for 256 rows.
//
// Work: persistent clusters of two blocks take items of 256 rows by 16 bands. A block has 8 of the
// bands, one for each warp. One warpgroup decodes while the other keeps the tensor cores busy.
//
// Memory: two threads each feed a ring through the copy engine, one with the block's tiles and one
// with panels of the input. Each block fetches half of a panel for both.
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/tile_gemm_hopper.cuh"

// Other GPUs get an empty kernel, which leaves some member functions unused.
#pragma nv_diag_suppress declared_but_not_referenced

namespace sapwood::cuda {
namespace {

constexpr int kThreads = 3 * kWarpgroupSize;
constexpr int kRows = kTallWork.tile_rows;
constexpr int kBands = kTallWork.tile_bands / 2;
constexpr PipelineShape kInputRing{5, sizeof(Panel<kRows>)};
constexpr int kWeightRingOffset = round_up(kInputRing.bytes(), kPanelAlignment);

// A stage of weights is the codes of the block's bands, and then their scales.
struct Problem : MappedProduct {
  PipelineShape weight_ring;
};

#ifdef SAPWOOD_HOPPER

using Sums = float[kRows / 8][4];

// Calls `visit` with this block's bands of each of its items.
template <class Visit>
__device__ __forceinline__ void for_each_item(const Problem& problem, Visit visit) {
  const int row_tiles = ceil_div(problem.product.input.rows, kRows);
  const int items = problem.work.max_items(problem.product);
  for (int index = blockIdx.x / 2; index < items; index += gridDim.x / 2) {
    TileItem item = find_item(problem.product, problem.work, row_tiles, index);
    item.first_band += blockIdx.x % 2 * kBands;
    visit(item);
  }
}

__device__ void copy_inputs(const Problem& problem, const TileItem& item, Pipeline& inputs) {
  const int own = blockIdx.x % 2 * kRows / 2;
#pragma unroll 1
  for (int half = 2 * item.first_step; half < 2 * item.end_step; ++half, inputs.advance()) {
    auto& panel = *reinterpret_cast<Panel<kRows>*>(inputs.await_empty(sizeof(Panel<kRows>)));
    copy_box_to_both(panel.vectors[own], problem.input_map, item.first_row + own,
                     half * kPanelColumns, inputs.filled());
  }
}

// sums[64, 256] += a[64, 16] * b[256, 16]^T
__device__ inline void multiply_slice(Sums& sums, const uint4& a, uint64_t b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16"
      " {" SAPWOOD_NAMES_128 "}, {%128, %129, %130, %131}, %132, 1, 1, 1, 0;"
      : SAPWOOD_SUMS_32(0), SAPWOOD_SUMS_32(8), SAPWOOD_SUMS_32(16), SAPWOOD_SUMS_32(24)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}

template <class Codec>
__device__ __forceinline__ void sum_tiles(const TileFormat& format, int band, int steps,
                                          Pipeline& weights, Pipeline& inputs, Sums& sums) {
  const int codes = band * Codec::kCodeBytes;
  const int scales = kBands * Codec::kCodeBytes + band * format.scale_bytes();
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const uint32_t stage = shared_address(weights.await_full());
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      HalfTile slices;
      Codec::decode(format, stage + codes, stage + scales, half, slices);
      const uint64_t panel = describe_operand(inputs.await_full());
      begin_products();
#pragma unroll
      for (int slice = 0; slice < 4; ++slice) {
        multiply_slice(sums, slices[slice], panel + slice * kNextColumns);
      }
      commit_products();
      await_products<0>();
      inputs.release(inputs.advance());
    }
    weights.release(weights.advance());
  }
  pin(sums);
}

#endif

__global__ void __launch_bounds__(kThreads, 1)
    tall_tile_gemm_kernel(const __grid_constant__ Problem problem) {
#ifdef SAPWOOD_HOPPER
  extern __shared__ __align__(kPanelAlignment) uint4 memory[];
  const TileProduct& product = problem.product;
  constexpr PipelineShape kShape = kInputRing;
  Pipeline inputs(memory, kShape, true);
  Pipeline weights(memory + kWeightRingOffset / sizeof(uint4), problem.weight_ring, true);
  inputs.open(kBands);
  weights.open(kBands);
  release_successor();
  const int warp = __shfl_sync(kAllLanes, warp_index(), 0);
  if (warp != 0) {
    await_inputs();  // weights can be fetched while the kernel ahead is still running
  }
  if (warpgroup_index() == 0) {
    become_producer();
    if (warp < 2 && is_elected()) {
      for_each_item(problem, [&](const TileItem& item) {
        warp == 0 ? copy_tiles(problem, item, kBands, 0, weights)
                  : copy_inputs(problem, item, inputs);
      });
    }
    inputs.close();
  } else {
    become_consumer();
    const int band = warp - kWarpgroupSize / kWarpSize;
    for_each_item(problem, [&](const TileItem& item) {
      const int row = (item.first_band + band) * kBandRows + lane_index() / 4 * 2;
      prefetch_terms(product, 0, row + lane_index() % 2);
      const int steps = __shfl_sync(kAllLanes, item.end_step - item.first_step, 0);
      Sums sums = {};
      with_codec(product.weights.format, [&]<class Codec>(Codec) {
        sum_tiles<Codec>(product.weights.format, band, steps, weights, inputs, sums);
      });
      finish_band(product, item, row, sums);
    });
    inputs.close();
  }
#endif
}

}  // namespace

void tall_tile_gemm(const Queue& queue, const TileProduct& product, const TileWork& work) {
  SAPWOOD_CHECK(work.tile_rows == kRows && work.tile_bands == 2 * kBands && work.tiles == nullptr);
  const PipelineShape weight_ring = PipelineShape::fit(
      queue.max_shared_bytes - kWeightRingOffset, kBands * product.weights.format.tile_bytes());
  const Problem problem{{product, work, kRows / 2, kBands}, weight_ring};
  const Grid grid{
      .blocks = dim3(2 * std::min(work.max_items(product), queue.multiprocessors / 2)),
      .threads = kThreads,
      .shared_bytes = kWeightRingOffset + weight_ring.bytes(),
      .cluster_blocks = 2,
  };
  launch(queue, tall_tile_gemm_kernel, grid, problem);
}

}  // namespace sapwood::cuda
