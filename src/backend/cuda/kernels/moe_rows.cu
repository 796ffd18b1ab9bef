// The passes over rows around grouped products. One block sorts; the others take a token each, and
// are bound by memory bandwidth.
#include "backend/cuda/kernels/columns.cuh"
#include "backend/cuda/kernels/gate.cuh"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/moe.h"
#include "backend/cuda/kernels/row_norm.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kThreads = kNormThreads;
constexpr int kSortThreads = 1024;
static_assert(RouteSpec::kMaxSlots <= kThreads);

using Split = SplitRows<kThreads>;

__global__ void activate_kernel(Activation activation, Tensor input, Tensor output) {
  take_turn();
  const int column = Split::own_column();
  if (column >= output.columns) {
    return;
  }
  const Bf16* source = row_of<Bf16>(input, blockIdx.x) + column;
  uint2& target = vector_at<uint2>(row_of<Bf16>(output, blockIdx.x) + column);
  const float4 first = unpack_four(vector_at<uint2>(source));
  const float4 up =
      activation.gated() ? unpack_four(vector_at<uint2>(source + output.columns)) : float4{};
  if (activation.kind == Activation::Kind::kGeluTanh) {
    constexpr Gate kGelu = Gate::kGeluTanh;
    target = pack_four({apply_gate(kGelu, first.x, up.x), apply_gate(kGelu, first.y, up.y),
                        apply_gate(kGelu, first.z, up.z), apply_gate(kGelu, first.w, up.w)});
  } else if (activation.gated()) {
    target = swiglu_four(activation, first, up);
  } else {
    target = relu2_four(first);
  }
}

// A counting sort. Experts take their rows and tiles in whatever order they ask.
__global__ void __launch_bounds__(kSortThreads) sort_kernel(Routing routing, SortedPairs sorted) {
  __shared__ int cursors[RouteSpec::kMaxExperts + RouteSpec::kMaxSlots];  // counts at first
  __shared__ int taken_rows;
  __shared__ int taken_tiles;
  for (int expert = threadIdx.x; expert < sorted.held.count; expert += kSortThreads) {
    cursors[expert] = 0;
  }
  if (threadIdx.x == 0) {
    taken_rows = taken_tiles = 0;
  }
  __syncthreads();
  take_turn();
  const auto for_each_pair = [&](auto visit) {
    constexpr int kInFlight = 8;
    for (int first = threadIdx.x; first < sorted.pairs; first += kInFlight * kSortThreads) {
      int experts[kInFlight];
#pragma unroll
      for (int index = 0, pair = first; index < kInFlight; ++index, pair += kSortThreads) {
        experts[index] = pair < sorted.pairs ? routing.experts[pair] : 0;
      }
#pragma unroll
      for (int index = 0, pair = first; index < kInFlight; ++index, pair += kSortThreads) {
        if (pair < sorted.pairs) {
          visit(pair, sorted.held.find(experts[index]));
        }
      }
    }
    __syncthreads();
  };

  for_each_pair([&](int /*pair*/, int expert) {
    if (expert != kNoExpert) {
      atomicAdd(&cursors[expert], 1);
    }
  });
  for (int expert = threadIdx.x; expert < sorted.held.count; expert += kSortThreads) {
    const int count = cursors[expert];
    const int first_row = cursors[expert] = atomicAdd(&taken_rows, count);
    int tile = atomicAdd(&taken_tiles, ceil_div(count, sorted.tile_rows));
    for (int row = 0; row < count; row += sorted.tile_rows) {
      sorted.tiles[tile++] = {expert, first_row + row, min(sorted.tile_rows, count - row)};
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    *sorted.tile_count = taken_tiles;
  }
  for_each_pair([&](int pair, int expert) {
    sorted.rows[pair] = expert != kNoExpert ? atomicAdd(&cursors[expert], 1) : expert;
  });
}

__global__ void dispatch_kernel(Tensor input, Norm norm, const int32_t* pair_rows, int slots,
                                Tensor rows) {
  __shared__ int targets[RouteSpec::kMaxSlots];
  const RowNorm row_norm(norm, input.columns);
  take_turn();
  if (threadIdx.x < slots) {
    targets[threadIdx.x] = pair_rows[blockIdx.x * slots + threadIdx.x];
  }
  const auto spread = [&]<class Vector>(int column, Vector values) {
    for (int slot = 0; slot < slots; ++slot) {
      if (targets[slot] != kNoExpert) {
        vector_at<Vector>(row_of<Bf16>(rows, targets[slot]) + column) = values;
      }
    }
  };
  if (norm) {  // whose reduction is also a barrier
    row_norm.apply(row_of<float>(input, blockIdx.x),
                   [&](int column, float4 values) { spread(column, pack_four(values)); });
    return;
  }
  __syncthreads();
  for (int column = 8 * threadIdx.x; column < input.columns; column += 8 * kThreads) {
    spread(column, vector_at<uint4>(row_of<Bf16>(input, blockIdx.x) + column));
  }
}

__global__ void combine_kernel(ExpertsArguments arguments, const int32_t* pair_rows, int slots,
                               Tensor rows) {
  __shared__ int sources[RouteSpec::kMaxSlots];
  __shared__ float weights[RouteSpec::kMaxSlots];
  take_turn();
  if (threadIdx.x < slots) {
    sources[threadIdx.x] = pair_rows[blockIdx.x * slots + threadIdx.x];
    const float weight = arguments.routing.weights[blockIdx.x * slots + threadIdx.x];
    weights[threadIdx.x] = sources[threadIdx.x] != kNoExpert ? weight : 0;
  }
  __syncthreads();
  const int column = Split::own_column();
  if (column >= rows.columns) {
    return;
  }
  float4& target = vector_at<float4>(row_of<float>(arguments.output, blockIdx.x) + column);
  const float4 earlier = arguments.accumulate ? target : float4{};
  float4 sum{};
#pragma unroll 4
  for (int slot = 0; slot < slots; ++slot) {
    const uint2 values = sources[slot] != kNoExpert
                             ? vector_at<uint2>(row_of<Bf16>(rows, sources[slot]) + column)
                             : uint2{};
    sum = sum + unpack_four(values) * weights[slot];
  }
  target = earlier + sum;
}

}  // namespace

void activate(const Queue& queue, const Activation& activation, Tensor input, Tensor output) {
  launch(queue, activate_kernel, Split::grid(output), activation, input, output);
}

void sort_pairs(const Queue& queue, Routing routing, const SortedPairs& sorted) {
  launch(queue, sort_kernel, {dim3(1), kSortThreads}, routing, sorted);
}

void dispatch(const Queue& queue, const ExpertsArguments& arguments, const SortedPairs& sorted,
              Tensor rows) {
  const int tokens = arguments.input.rows;
  const Grid grid{.blocks = dim3(tokens), .threads = kThreads, .shares_multiprocessor = false};
  launch(queue, dispatch_kernel, grid, arguments.input, arguments.norm, sorted.rows,
         sorted.pairs / tokens, rows);
}

void combine(const Queue& queue, const ExpertsArguments& arguments, const SortedPairs& sorted,
             Tensor rows) {
  Grid grid = Split::grid(arguments.output);
  grid.shares_multiprocessor = false;
  launch(queue, combine_kernel, grid, arguments, sorted.rows, sorted.pairs / arguments.input.rows,
         rows);
}

}  // namespace sapwood::cuda
