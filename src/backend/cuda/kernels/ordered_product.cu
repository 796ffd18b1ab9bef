// Each output is one chain of matrix instructions from the first input column to the last, so the
// size of a tile changes no bit. Sums are never split; narrow tiles fill the GPU instead.
//
// Work: persistent blocks take tiles, with a warpgroup for each 64 input rows.
//
// Memory: two threads feed a ring through the copy engine, one of them with weights while the
// kernel ahead still runs. Two blocks of a cluster may each fetch half of an operand for both.
#include <algorithm>
#include <cmath>

#include "backend/cuda/kernels/gate.cuh"
#include "backend/cuda/kernels/hopper.cuh"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/ordered_product.h"
#include "backend/cuda/kernels/product.cuh"

// Other GPUs get an empty kernel, which leaves some member functions unused.
#pragma nv_diag_suppress declared_but_not_referenced

namespace sapwood::cuda {
namespace {

constexpr int kRingBytes = 200 * 1024;
constexpr int kStagedColumns = 32;

// A warp's sums on their way to lanes that each store eight adjacent ones.
using Staging = float[16][kStagedColumns + 8];

template <int kInputRows, int kWeightRows>
struct Shared {
  static constexpr int kConsumers = ceil_div(kInputRows, 64);
  static constexpr int kThreads = kConsumers * kWarpgroupSize + 2 * kWarpSize;

  // An instruction always reads 64 input rows. What follows fewer gives sums that nobody stores.
  struct Stage {
    Panel<kInputRows> input;
    Panel<kWeightRows> weights;
  };
  static constexpr int kStages = kRingBytes / sizeof(Stage);

  Ring<Stage, kStages> ring;
  Staging staging[4 * kConsumers];
};

// A patch is the one or two tiles that a cluster takes at a time.
struct Plan {
  constexpr int cluster_blocks() const { return shares_input || shares_weights ? 2 : 1; }
  constexpr int patches() const { return row_patches * column_patches; }

  // The first input row and the first weight row of this block's tile. Patches are taken in bands
  // of rows, so that those in progress share operands in L2.
  __device__ int2 corner(int patch) const {
    constexpr int kBand = 8;
    const int band_start = patch / (kBand * column_patches) * kBand;
    const int height = min(kBand, row_patches - band_start);
    const int within = patch - band_start * column_patches;
    const auto own = [](int index, bool paired) {
      return paired ? 2 * index + blockIdx.x % 2 : index;
    };
    return make_int2(own(band_start + within % height, shares_weights) * input_rows,
                     own(within / height, shares_input) * weight_rows);
  }

  int input_rows;  // of a tile
  int weight_rows;
  bool shares_input;
  bool shares_weights;
  int row_patches;
  int column_patches;
};

struct Operands {
  CUtensorMap input;
  CUtensorMap weights;
};

#ifdef SAPWOOD_HOPPER

template <int kRows>
__device__ void fetch(Panel<kRows>& panel, const CUtensorMap& map, bool is_shared, int row,
                      int step, Barrier& filled) {
  if (is_shared) {
    const int half = blockIdx.x % 2 * kRows / 2;
    copy_box_to_both(panel.vectors[half], map, row + half, step * kPanelColumns, filled);
  } else {
    copy_box(&panel, map, row, step * kPanelColumns, filled);
  }
}

// Calls visit(stage, its barrier, the tile's corner, step) as each stage falls empty.
template <class Stages, class Visit>
__device__ void for_each_empty_stage(const Plan& plan, int steps, Stages& ring, Visit visit) {
  const int blocks = plan.cluster_blocks();
  unsigned use = 0;
  for (int patch = blockIdx.x / blocks; patch < plan.patches(); patch += gridDim.x / blocks) {
    const int2 corner = plan.corner(patch);
    for (int step = 0; step < steps; ++step, ++use) {
      visit(ring.await_empty(use), ring.fill_of(use), corner, step);
    }
  }
}

template <class Stages>
__device__ void produce(const Plan& plan, const Operands& operands, int steps, Stages& ring) {
  if (warp_index() % 2 == 0) {
    for_each_empty_stage(
        plan, steps, ring, [&](auto& stage, Barrier& filled, int2 corner, int step) {
          filled.arrive_expecting(sizeof(stage));
          fetch(stage.weights, operands.weights, plan.shares_weights, corner.y, step, filled);
        });
    return;
  }
  asm volatile("prefetch.tensormap [%0];" ::"l"(&operands.input));
  await_inputs();
  for_each_empty_stage(plan, steps, ring, [&](auto& stage, Barrier& filled, int2 corner, int step) {
    fetch(stage.input, operands.input, plan.shares_input, corner.x, step, filled);
  });
}

__device__ void store_four(const Product& product, int row, int column, float4 values) {
  const Tensor& output = product.output;
  const bool is_aligned =
      output.stride % 4 == 0 && reinterpret_cast<uintptr_t>(output.data) % sizeof(float4) == 0;
  if (!is_aligned || column + 4 > output.columns) {
#pragma unroll 1
    for (int end = min(column + 4, output.columns); column < end; ++column) {
      store_output(product, row, column, values.x);
      values = {values.y, values.z, values.w, 0};
    }
  } else if (output.dtype == DType::kBF16) {
    vector_at<uint2>(row_of<Bf16>(output, row) + column) = pack_four(values);
  } else if (product.accumulate) {
    atomicAdd(&vector_at<float4>(row_of<float>(output, row) + column), values);
  } else {
    vector_at<float4>(row_of<float>(output, row) + column) = values;
  }
}

__device__ float4 bias_at(const Product& product, int column) {
  const auto at = [&](int offset) {
    return column + offset < product.weights.rows ? product.bias[column + offset] : 0;
  };
  return {at(0), at(1), at(2), at(3)};
}

__device__ void flush(const Product& product, const Staging& staging, int2 corner) {
  if (product.gate != Gate::kNone) {
    const int column = lane_index() % 4 * 8;
#pragma unroll 1
    for (int row = lane_index() / 4; row < min(16, product.output.rows - corner.x); row += 8) {
      const float4 low = vector_at<float4>(&staging[row][column]);
      const float4 high = vector_at<float4>(&staging[row][column + 4]);
      const auto gated = [&](float gate, float up) { return apply_gate(product.gate, gate, up); };
      store_four(
          product, corner.x + row, (corner.y + column) / 2,
          {gated(low.x, low.y), gated(low.z, low.w), gated(high.x, high.y), gated(high.z, high.w)});
    }
    return;
  }
  const int column = lane_index() % 8 * 4;
  const float4 bias = product.bias != nullptr ? bias_at(product, corner.y + column) : float4{};
#pragma unroll 1
  for (int row = lane_index() / 8; row < min(16, product.output.rows - corner.x); row += 4) {
    store_four(product, corner.x + row, corner.y + column,
               vector_at<float4>(&staging[row][column]) + bias);
  }
}

// `corner` is that of the warp's 16 rows.
template <int kCount>
__device__ void finish(const Product& product, const float (&sums)[kCount][4], int2 corner,
                       Staging& staging) {
#pragma unroll
  for (int first = 0; first < 8 * kCount; first += kStagedColumns) {
#pragma unroll
    for (int column = 0; column < kStagedColumns; column += 8) {
      const float(&own)[4] = sums[(first + column) / 8];
      float* cell = &staging[lane_index() / 4][column + lane_index() % 4 * 2];
      vector_at<float2>(cell) = {own[0], own[1]};
      vector_at<float2>(cell + 8 * std::size(staging[0])) = {own[2], own[3]};
    }
    __syncwarp();
    flush(product, staging, {corner.x, corner.y + first});
    __syncwarp();
  }
}

template <int kWeightRows, class Memory>
__device__ void consume(const Product& product, const Plan& plan, int steps, int warpgroup,
                        Memory& shared) {
  auto& ring = shared.ring;
  const int blocks = plan.cluster_blocks();
  const auto release = [&](unsigned used) {
    if (const int thread = threadIdx.x % kWarpgroupSize; thread < blocks) {
      blocks == 1 ? ring.drain_of(used).arrive() : ring.drain_of(used).arrive_at(thread);
    }
  };
  await_inputs();
  unsigned use = 0;
  for (int patch = blockIdx.x / blocks; patch < plan.patches(); patch += gridDim.x / blocks) {
    float sums[kWeightRows / 8][4];
    __builtin_assume(steps > 0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++use) {
      const auto& stage = ring.await_full(use);
      const uint64_t input = describe_operand(stage.input.vectors + 64 * warpgroup);
      const uint64_t weights = describe_operand(&stage.weights);
      start_panel_products(sums, input, weights, step > 0);
      await_products<1>();
      if (step > 0) {
        release(use - 1);
      }
    }
    await_products<0>();
    pin(sums);
    release(use - 1);
    if (const int2 corner = plan.corner(patch); 16 * warp_index() < plan.input_rows) {
      finish(product, sums, {corner.x + 16 * warp_index(), corner.y}, shared.staging[warp_index()]);
    }
  }
}

__device__ void sync_blocks(const Plan& plan) {
  if (plan.cluster_blocks() > 1) {
    sync_cluster();
  } else {
    __syncthreads();
  }
}

#endif

template <int kInputRows, int kWeightRows>
__global__ void __launch_bounds__(Shared<kInputRows, kWeightRows>::kThreads, 1)
    ordered_product_kernel(const __grid_constant__ Product product,
                           const __grid_constant__ Plan plan,
                           const __grid_constant__ Operands operands) {
#ifdef SAPWOOD_HOPPER
  extern __shared__ __align__(kPanelAlignment) uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<kInputRows, kWeightRows>*>(memory);
  const int steps = ceil_div(product.weights.columns, kPanelColumns);
  release_successor();
  if (threadIdx.x == 0) {
    shared.ring.reset(shared.kConsumers * plan.cluster_blocks());
  }
  sync_blocks(plan);
  if (const int warpgroup = warpgroup_index(); warpgroup < shared.kConsumers) {
    consume<kWeightRows>(product, plan, steps, warpgroup, shared);
  } else {
    if (lane_index() == 0) {
      produce(plan, operands, steps, shared.ring);
    }
    __syncwarp();
  }
  sync_blocks(plan);  // neither block may end while the other can still signal it
#endif
}

template <int kInputRows, int kWeightRows>
void launch_tiles(const Queue& queue, const Product& product, const Plan& plan) {
  using Memory = Shared<kInputRows, kWeightRows>;
  const auto map_of = [](const Tensor& matrix, int tile_rows, bool is_shared) {
    return make_tensor_map(matrix, is_shared ? tile_rows / 2 : tile_rows);
  };
  const unsigned blocks = plan.cluster_blocks();
  const Grid grid{
      .blocks = dim3(blocks * std::min<int>(plan.patches(), queue.multiprocessors / blocks)),
      .threads = Memory::kThreads,
      .shared_bytes = sizeof(Memory),
      .cluster_blocks = blocks,
  };
  launch(queue, ordered_product_kernel<kInputRows, kWeightRows>, grid, product, plan,
         {map_of(product.input, kInputRows, plan.shares_input),
          map_of(product.weights, kWeightRows, plan.shares_weights)});
}

struct Tiling {
  int input_rows;
  int weight_rows;
  void (*launch)(const Queue&, const Product&, const Plan&);
};

template <int kInputRows, int kWeightRows>
constexpr Tiling kTiling{kInputRows, kWeightRows, launch_tiles<kInputRows, kWeightRows>};

constexpr Tiling kTilings[] = {kTiling<16, 64>,   kTiling<16, 32>,   kTiling<128, 256>,
                               kTiling<128, 192>, kTiling<128, 128>, kTiling<64, 128>,
                               kTiling<128, 64>,  kTiling<64, 64>,   kTiling<64, 32>};

Plan plan_for(const Product& product, const Tiling& tiling) {
  const int row_tiles = ceil_div(product.input.rows, tiling.input_rows);
  const int column_tiles = ceil_div(product.weights.rows, tiling.weight_rows);
  const bool shares_weights =
      tiling.weight_rows >= tiling.input_rows && tiling.input_rows >= 64 && row_tiles % 2 == 0;
  const bool shares_input = !shares_weights && tiling.input_rows >= 64;
  return {tiling.input_rows,
          tiling.weight_rows,
          shares_input,
          shares_weights,
          row_tiles / (shares_weights ? 2 : 1),
          ceil_div(column_tiles, shares_input ? 2 : 1)};
}

// In cycles, for 64 input columns. A step is bound by the tensor cores or by filling its stage.
double cost_of(const Queue& queue, const Plan& plan) {
  const double products = ceil_div(plan.input_rows, 64) * std::max(2 * plan.weight_rows, 128);
  const double filling = 3.2 * (plan.input_rows + plan.weight_rows);
  return ceil_div(plan.patches(), queue.multiprocessors / plan.cluster_blocks()) *
         std::max(products, filling);
}

}  // namespace

// It fetches weights while the kernel ahead runs, and has the gate in its epilogue. That outweighs
// cuBLASLt's split sums as long as the weights bound the product and their tiles fill the GPU.
bool ordered_product_wins(const Queue& queue, const Product& product) {
  constexpr int kMostRows = 128;
  constexpr int kLeastWeightRows = 4096;
  return queue.generation == 9 && product.input.rows <= kMostRows &&
         product.weights.rows >= kLeastWeightRows;
}

void ordered_product(const Queue& queue, const Product& product) {
  const Tiling* best = std::ranges::min_element(kTilings, {}, [&](const Tiling& tiling) {
    return cost_of(queue, plan_for(product, tiling));
  });
  best->launch(queue, product, plan_for(product, *best));
}

}  // namespace sapwood::cuda
