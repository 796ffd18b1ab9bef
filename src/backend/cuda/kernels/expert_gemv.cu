// The experts of a few tokens. Bound by reading their weights, whose addresses are known only once
// the tokens have been routed.
//
// Work: tokens divide the multiprocessors among them. A task is two weight rows of one slot's
// expert, and a warp takes one at a time. Going up, a block has a run of all of a token's tasks.
// Going down, it has all slots of a run of outputs, and sums them in order.
//
// Memory: the token's input sits in shared memory. Weights stream through a ring for each warp, in
// which a lane reads only what it has copied itself, so warps never wait for each other.
#include <algorithm>

#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/moe.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kStages = 4;
constexpr int kStageColumns = 8 * kWarpSize;
static_assert(RouteSpec::kMaxSlots <= kWarpSize, "a lane holds a slot");

using Ring = uint4[kStages][2][kWarpSize];

// Rows of ExpertProduct::weights.
struct RowPair {
  int first;
  int second;
};

// Walks a warp over tasks `first`, `first + kWarps` and so on, up to `end`.
template <class RowsOf>
class TaskStream {
 public:
  __device__ TaskStream(Ring& ring, const Tensor& weights, int first, int end, RowsOf rows_of)
      : ring_(ring), weights_(weights), rows_of_(rows_of), task_(first), end_(end) {
    // Weights are read once, so they are the first to leave L2.
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy_));
    seek();
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) {
      load_next();
    }
  }

  // The products of the next task's rows with `values`, in every lane.
  __device__ float2 multiply_next(const Bf16* values) {
    const int lane = lane_index();
    float sums[2][4] = {};
    for (int first = 0; first < weights_.columns; first += kStageColumns) {
      const int column = first + 8 * lane;
      const uint4 input = column < weights_.columns ? vector_at<uint4>(values + column) : uint4{};
      await_copies<kStages - 1>();
      const uint4 top = ring_[stage_][0][lane];
      const uint4 bottom = ring_[stage_][1][lane];
      multiply_add(sums[0], {top.x, bottom.x, top.y, bottom.y}, {input.x, input.y});
      multiply_add(sums[1], {top.z, bottom.z, top.w, bottom.w}, {input.z, input.w});
      load_next();
    }
    // Four lanes' weights meet their own inputs only on the diagonal of the result.
    const int group = lane / 4;
    const auto diagonal = [&](int at) {
      const float sum =
          group % 2 == 0 ? sums[0][at] + sums[1][at] : sums[0][at + 1] + sums[1][at + 1];
      return warp_reduce(lane % 4 == group / 2 ? sum : 0, Sum{});
    };
    return {diagonal(0), diagonal(2)};
  }

 private:
  __device__ void seek() {
    if (task_ < end_) {
      const RowPair rows = rows_of_(task_);
      sources_[0] = static_cast<const Bf16*>(weights_.data) + rows.first * weights_.stride;
      sources_[1] = static_cast<const Bf16*>(weights_.data) + rows.second * weights_.stride;
    }
  }

  __device__ void load_next() {
    if (task_ < end_) {
      const int column = column_ + 8 * lane_index();
      const bool present = column < weights_.columns;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(
                         shared_address(&ring_[stage_][row][lane_index()])),
                     "l"(sources_[row] + (present ? column : 0)), "r"(present ? 16 : 0),
                     "l"(policy_)
                     : "memory");
      }
      column_ += kStageColumns;
      if (column_ >= weights_.columns) {
        column_ = 0;
        task_ += kWarps;
        seek();
      }
    }
    commit_copies();
    stage_ = stage_ + 1 == kStages ? 0 : stage_ + 1;
  }

  Ring& ring_;
  const Tensor& weights_;
  RowsOf rows_of_;
  int task_;
  int end_;
  int column_ = 0;
  int stage_ = 0;
  const Bf16* sources_[2];
  uint64_t policy_;
};

struct Work {
  ExpertLayer layer;
  ExpertsArguments arguments;
  Tensor inner;
};

// Lane s gets the value for slot s of the block's token.
template <class T>
__device__ T of_own_slot(const T* values, int slots) {
  return lane_index() < slots ? __ldcg(values + blockIdx.y * slots + lane_index()) : T{};
}

__device__ int share_start(int count, int block) {
  return static_cast<int>(int64_t{count} * block / gridDim.x);
}

__device__ float2 bias_of(const ExpertProduct& product, RowPair rows) {
  return product.bias != nullptr ? float2{product.bias[rows.first], product.bias[rows.second]}
                                 : float2{};
}

__device__ void stage_plain(const Bf16* source, int count, Bf16* values) {
#pragma unroll 4
  for (int column = 8 * threadIdx.x; column < count; column += 8 * kThreads) {
    vector_at<uint4>(values + column) = __ldcg(&vector_at<uint4>(source + column));
  }
  __syncthreads();
}

// Applies the norm's scale, and returns its 1 / rms for the sums to be multiplied by.
__device__ float stage_input(const Tensor& input, const Norm& norm, Bf16* values) {
  const int64_t start = blockIdx.y * input.stride;
  if (!norm) {
    stage_plain(static_cast<const Bf16*>(input.data) + start, input.columns, values);
    return 1;
  }
  float squares = 0;
#pragma unroll 4
  for (int column = 4 * threadIdx.x; column < input.columns; column += 4 * kThreads) {
    const float4 row = __ldcg(&vector_at<float4>(static_cast<float*>(input.data) + start + column));
    squares += sum_of_squares(row);
    vector_at<uint2>(values + column) =
        pack_four(row * __ldg(&vector_at<float4>(norm.scale + column)));
  }
  return rsqrtf(block_reduce(squares, Sum{}) / input.columns + norm.epsilon);
}

__global__ void __launch_bounds__(kThreads, 2) up_kernel(const __grid_constant__ Work work) {
  extern __shared__ uint4 memory[];
  Ring* rings = reinterpret_cast<Ring*>(memory);
  Bf16* values = reinterpret_cast<Bf16*>(rings + kWarps);
  const ExpertProduct& up = work.layer.up;
  const int slots = work.layer.slots;
  const int slot_tasks = up.expert_rows() / 2;
  const int first = share_start(slots * slot_tasks, blockIdx.x) + warp_index();
  const int end = share_start(slots * slot_tasks, blockIdx.x + 1);

  take_turn();  // `down_kernel` relies on starting only after this has waited
  const int own_expert = of_own_slot(work.arguments.routing.experts, slots);
  const auto rows_of = [&](int task) {
    const int start = __shfl_sync(kAllLanes, own_expert, task / slot_tasks) * up.expert_rows();
    const int index = task % slot_tasks;
    return up.gated() ? RowPair{start + index, start + up.outputs + index}
                      : RowPair{start + 2 * index, start + 2 * index + 1};
  };
  TaskStream stream(rings[warp_index()], up.weights, first, end, rows_of);
  const float factor = stage_input(work.arguments.input, work.arguments.norm, values);

  Bf16* inner = static_cast<Bf16*>(work.inner.data) + blockIdx.y * slots * work.inner.stride;
  for (int task = first; task < end; task += kWarps) {
    const float2 bias = bias_of(up, rows_of(task));
    const float2 sums = stream.multiply_next(values);
    const float2 results = {sums.x * factor + bias.x, sums.y * factor + bias.y};
    if (lane_index() == 0 && up.gated()) {
      inner[task] = __float2bfloat16(swiglu(up.activation, results.x, results.y));
    } else if (lane_index() == 0) {
      vector_at<uint32_t>(inner + 2 * task) = pack_pair(relu2(results.x), relu2(results.y));
    }
  }
}

__global__ void __launch_bounds__(kThreads, 2) down_kernel(const __grid_constant__ Work work) {
  extern __shared__ uint4 memory[];
  const ExpertProduct& down = work.layer.down;
  const int slots = work.layer.slots;
  Ring* rings = reinterpret_cast<Ring*>(memory);
  Bf16* values = reinterpret_cast<Bf16*>(rings + kWarps);
  float* shares = reinterpret_cast<float*>(values + slots * down.inputs());  // [slot][output]
  const int first_output = 2 * share_start(down.outputs / 2, blockIdx.x);
  const int slot_tasks = share_start(down.outputs / 2, blockIdx.x + 1) - first_output / 2;

  // The routing was complete before `up_kernel` let this start, so it can be read before the wait.
  const int own_expert = of_own_slot(work.arguments.routing.experts, slots);
  const float own_weight = of_own_slot(work.arguments.routing.weights, slots);
  const auto rows_of = [&](int task) {
    const int row = __shfl_sync(kAllLanes, own_expert, task / slot_tasks) * down.outputs +
                    first_output + task % slot_tasks * 2;
    return RowPair{row, row + 1};
  };
  TaskStream stream(rings[warp_index()], down.weights, warp_index(), slots * slot_tasks, rows_of);
  take_turn();
  stage_plain(static_cast<const Bf16*>(work.inner.data) + blockIdx.y * slots * work.inner.stride,
              slots * down.inputs(), values);

  for (int task = warp_index(); task < slots * slot_tasks; task += kWarps) {
    const int slot = task / slot_tasks;
    const float2 bias = bias_of(down, rows_of(task));
    const float2 sums = stream.multiply_next(values + slot * down.inputs());
    if (lane_index() == slot) {
      vector_at<float2>(shares + 2 * task) = {(sums.x + bias.x) * own_weight,
                                              (sums.y + bias.y) * own_weight};
    }
  }
  __syncthreads();

  const Tensor& output = work.arguments.output;
  float* targets = static_cast<float*>(output.data) + blockIdx.y * output.stride + first_output;
  for (int index = threadIdx.x; index < 2 * slot_tasks; index += kThreads) {
    float sum = 0;
    for (int slot = 0; slot < slots; ++slot) {
      sum += shares[slot * 2 * slot_tasks + index];
    }
    if (work.arguments.accumulate) {
      atomicAdd(targets + index, sum);  // the only writer; this spares the round trip of a load
    } else {
      targets[index] = sum;
    }
  }
}

Grid grid_for(const Queue& queue, int tokens, int tasks, int value_bytes) {
  const int blocks = std::clamp(queue.multiprocessors / tokens, 1, tasks);
  return {dim3(blocks, tokens), kThreads, kWarps * static_cast<int>(sizeof(Ring)) + value_bytes};
}

Grid up_grid(const Queue& queue, const ExpertLayer& layer, int tokens) {
  return grid_for(queue, tokens, layer.slots * layer.up.expert_rows() / 2, 2 * layer.up.inputs());
}

Grid down_grid(const Queue& queue, const ExpertLayer& layer, int tokens) {
  const int slot_tasks = layer.down.outputs / 2;
  Grid grid = grid_for(queue, tokens, slot_tasks, 2 * layer.slots * layer.down.inputs());
  grid.shared_bytes += layer.slots * ceil_div(slot_tasks, grid.blocks.x) * sizeof(float2);
  return grid;
}

}  // namespace

bool expert_gemv_fits(const Queue& queue, const ExpertLayer& layer, int tokens) {
  constexpr int kStaticBytes = 1024;
  return tokens <= queue.multiprocessors &&
         std::max(up_grid(queue, layer, tokens).shared_bytes,
                  down_grid(queue, layer, tokens).shared_bytes) <=
             queue.max_shared_bytes - kStaticBytes;
}

void expert_gemv(const Queue& queue, const ExpertLayer& layer, const ExpertsArguments& arguments,
                 Tensor inner) {
  const Work work{layer, arguments, inner};
  launch(queue, up_kernel, up_grid(queue, layer, arguments.input.rows), work);
  launch(queue, down_kernel, down_grid(queue, layer, arguments.input.rows), work);
}

}  // namespace sapwood::cuda
