// A linear layer and the experts of a few tokens, on the strands of strand.cuh.
//
// Work: each multiprocessor gets one block, and each block a run of tiles. For experts, tokens
// divide the multiprocessors among them. Going down, a block has all slots of its outputs, and sums
// them in order.
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/moe.cuh"
#include "backend/cuda/kernels/ordered_gemv.h"
#include "backend/cuda/kernels/product.cuh"
#include "backend/cuda/kernels/strand.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kMaxRows = 8;
constexpr int kTileRows = 2 * kTilePairs;
constexpr int kStaticBytes = 1024;
constexpr int kLeastRingBytes = 72 * 1024;

struct ExpertWork {
  ExpertLayer layer;
  ExpertsArguments arguments;
  Tensor inner;
};

constexpr int input_bytes(int rows, int columns) {
  return rows * padded_columns(columns) * static_cast<int>(sizeof(Bf16));
}

#ifdef SAPWOOD_HOPPER

// A block's run of `all` things.
struct Run {
  __device__ explicit Run(int all)
      : first(all * blockIdx.x / gridDim.x), count(all * (blockIdx.x + 1) / gridDim.x - first) {}

  int first;
  int count;
};

__device__ Bf16* after_rings(uint4* memory, const StrandLayout& layout) {
  return reinterpret_cast<Bf16*>(memory + layout.bytes() / sizeof(uint4));
}

// Lane s gets the expert in slot s of the block's token.
__device__ int expert_of_lane(const ExpertWork& work) {
  const int32_t* experts = work.arguments.routing.experts + blockIdx.y * work.layer.slots;
  return lane_index() < work.layer.slots ? __ldcg(experts + lane_index()) : 0;
}

// The lane's pair of sums for the first input row, with their biases.
template <class RowOf>
__device__ float2 biased(const ExpertProduct& product, RowOf row_of, int tile,
                         const float (&sums)[4]) {
  if (product.bias == nullptr) {
    return {sums[0], sums[2]};
  }
  return {sums[0] + product.bias[row_of(tile, lane_index() / 4, 0)],
          sums[2] + product.bias[row_of(tile, lane_index() / 4, 1)]};
}

#endif

__global__ void __launch_bounds__(kStrandThreads)
    ordered_gemv_kernel(const __grid_constant__ Product product,
                        const __grid_constant__ StrandLayout layout) {
#ifdef SAPWOOD_HOPPER
  extern __shared__ uint4 memory[];
  const Tensor& input = product.input;
  const Run tiles(ceil_div(product.weights.rows, kTileRows));
  const auto column_of = [&](int tile, int pair) {
    return (tiles.first + tile) * kTileRows + 2 * pair;
  };
  release_successor();
  const RowNorm norm(product.norm, input.columns);
  Strand strand(memory, layout, product.weights, tiles.count, [&](int tile, int pair, int member) {
    return min(column_of(tile, pair) + member, product.weights.rows - 1);
  });
  strand.fill();

  await_inputs();
  Bf16* values = after_rings(memory, layout);
  stage_rows(input, 0, input.rows, norm, values);
  values += min(lane_index() % 8, input.rows - 1) * padded_columns(input.columns);
  const auto finish = [&](int tile, const float(&sums)[4]) {
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      if (const int row = lane_index() % 4 * 2 + own; row < input.rows) {
        store_pair(product, row, column_of(tile, lane_index() / 4), {sums[own], sums[own + 2]});
      }
    }
  };
  strand.run([&](int /*tile*/) { return values; }, finish);
#endif
}

__global__ void __launch_bounds__(kStrandThreads)
    ordered_up_kernel(const __grid_constant__ ExpertWork work,
                      const __grid_constant__ StrandLayout layout) {
#ifdef SAPWOOD_HOPPER
  extern __shared__ uint4 memory[];
  const ExpertProduct& up = work.layer.up;
  const int slot_tiles = up.expert_rows() / kTileRows;
  const Run tiles(work.layer.slots * slot_tiles);
  int own_expert = 0;
  const auto row_of = [&](int tile, int pair, int member) {
    tile += tiles.first;
    const int start = __shfl_sync(kAllLanes, own_expert, tile / slot_tiles) * up.expert_rows();
    const int index = tile % slot_tiles * kTilePairs + pair;
    return start + (up.gated() ? member * up.outputs + index : 2 * index + member);
  };
  const RowNorm norm(work.arguments.norm, up.inputs());
  Strand strand(memory, layout, up.weights, tiles.count, row_of);

  take_turn();  // `ordered_down_kernel` relies on starting only after this has waited
  own_expert = expert_of_lane(work);
  strand.fill();
  Bf16* values = after_rings(memory, layout);
  stage_rows(work.arguments.input, blockIdx.y, 1, norm, values);
  Bf16* inner = cuda::row_of<Bf16>(work.inner, blockIdx.y * work.layer.slots);
  const auto finish = [&](int tile, const float(&sums)[4]) {
    const float2 results = biased(up, row_of, tile, sums);
    const int pair = (tiles.first + tile) * kTilePairs + lane_index() / 4;
    if (lane_index() % 4 == 0 && up.gated()) {
      inner[pair] = __float2bfloat16(swiglu(up.activation, results.x, results.y));
    } else if (lane_index() % 4 == 0) {
      vector_at<uint32_t>(inner + 2 * pair) = pack_pair(relu2(results.x), relu2(results.y));
    }
  };
  strand.run([&](int /*tile*/) { return values; }, finish);
#endif
}

__global__ void __launch_bounds__(kStrandThreads)
    ordered_down_kernel(const __grid_constant__ ExpertWork work,
                        const __grid_constant__ StrandLayout layout) {
#ifdef SAPWOOD_HOPPER
  extern __shared__ uint4 memory[];
  __shared__ float weights[RouteSpec::kMaxSlots];
  const ExpertProduct& down = work.layer.down;
  const int slots = work.layer.slots;
  const Run tiles(down.outputs / kTileRows);  // of each slot

  // The routing was complete before the kernel ahead let this start.
  const int own_expert = expert_of_lane(work);
  const auto row_of = [&](int tile, int pair, int member) {
    return __shfl_sync(kAllLanes, own_expert, tile / tiles.count) * down.outputs +
           (tiles.first + tile % tiles.count) * kTileRows + 2 * pair + member;
  };
  Strand strand(memory, layout, down.weights, slots * tiles.count, row_of);
  strand.fill();
  if (threadIdx.x < slots) {
    weights[threadIdx.x] =
        __ldcg(work.arguments.routing.weights + blockIdx.y * slots + threadIdx.x);
  }

  take_turn();
  Bf16* values = after_rings(memory, layout);
  Bf16* shares = values + slots * padded_columns(down.inputs());  // [slot][output]
  stage_rows(work.inner, blockIdx.y * slots, slots, {{}, 0}, values);
  strand.run([&](int tile) { return values + tile / tiles.count * padded_columns(down.inputs()); },
             [&](int tile, const float(&sums)[4]) {
               const float2 results = biased(down, row_of, tile, sums);
               if (lane_index() % 4 == 0) {
                 vector_at<uint32_t>(shares + tile * kTileRows + lane_index() / 2) =
                     pack_pair(results.x, results.y);
               }
             });
  __syncthreads();

  float* targets = cuda::row_of<float>(work.arguments.output, blockIdx.y) + tiles.first * kTileRows;
  for (int index = threadIdx.x; index < tiles.count * kTileRows; index += kStrandThreads) {
    float sum = 0;
    for (int slot = 0; slot < slots; ++slot) {
      const Bf16 share = shares[slot * tiles.count * kTileRows + index];
      sum = fmaf(__bfloat162float(share), weights[slot], sum);
    }
    if (work.arguments.accumulate) {
      atomicAdd(targets + index, sum);  // the only writer; this spares the round trip of a load
    } else {
      targets[index] = sum;
    }
  }
#endif
}

struct Launch {
  Grid grid;
  StrandLayout layout;
};

// The rings take what `other_bytes` leave of a multiprocessor. Deep ones gain more than room for
// the next kernel would.
Launch plan_launch(const Queue& queue, dim3 blocks, int tiles, int columns, int other_bytes) {
  const auto layout =
      StrandLayout::fit(tiles, columns, queue.max_shared_bytes - 2 * kStaticBytes - other_bytes);
  return {{blocks, kStrandThreads, layout.bytes() + other_bytes + 128}, layout};
}

// As few blocks as give the busiest one no more tiles.
Launch plan_experts(const Queue& queue, const ExpertLayer& layer, int tokens, bool is_down) {
  const int columns = is_down ? layer.down.inputs() : layer.up.inputs();
  const int all = (is_down ? layer.down.outputs : layer.slots * layer.up.expert_rows()) / kTileRows;
  const int most = ceil_div(all, queue.multiprocessors / tokens);
  const int tiles = is_down ? layer.slots * most : most;
  const int other_bytes = is_down
                              ? input_bytes(layer.slots, columns) + tiles * kTileRows * sizeof(Bf16)
                              : input_bytes(1, columns);
  return plan_launch(queue, dim3(ceil_div(all, most), tokens), tiles, columns, other_bytes);
}

}  // namespace

int ordered_gemv_max_rows(const Queue& queue, int inputs) {
  const int room = queue.max_shared_bytes - 2 * kStaticBytes - kLeastRingBytes;
  return inputs % kChainColumns == 0 ? std::min(kMaxRows, room / input_bytes(1, inputs)) : 0;
}

void ordered_gemv(const Queue& queue, const Product& product) {
  const int inputs = product.weights.columns;
  const int all = ceil_div(product.weights.rows, kTileRows);
  const int tiles = ceil_div(all, queue.multiprocessors);
  const Launch plan = plan_launch(queue, dim3(ceil_div(all, tiles)), tiles, inputs,
                                  input_bytes(product.input.rows, inputs));
  launch(queue, ordered_gemv_kernel, plan.grid, product, plan.layout);
}

bool ordered_expert_gemv_fits(const Queue& queue, const ExpertLayer& layer, int tokens) {
  const auto fits = [&](bool is_down) {
    return plan_experts(queue, layer, tokens, is_down).grid.shared_bytes <=
           queue.max_shared_bytes - kStaticBytes;
  };
  return queue.generation == 9 && tokens <= queue.multiprocessors &&
         layer.up.inputs() % kChainColumns == 0 && layer.down.inputs() % kChainColumns == 0 &&
         fits(false) && fits(true);
}

void ordered_expert_gemv(const Queue& queue, const ExpertLayer& layer,
                         const ExpertsArguments& arguments, Tensor inner) {
  const ExpertWork work{layer, arguments, inner};
  const Launch up = plan_experts(queue, layer, arguments.input.rows, false);
  const Launch down = plan_experts(queue, layer, arguments.input.rows, true);
  launch(queue, ordered_up_kernel, up.grid, work, up.layout);
  launch(queue, ordered_down_kernel, down.grid, work, down.layout);
}

}  // namespace sapwood::cuda
