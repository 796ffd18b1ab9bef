// Bound by reading the weights once, so the aim is that memory never idles, not even between
// kernels.
//
// Work: each multiprocessor gets one block, and each block a run of tiles of 8 weight rows. A tile
// is cut into stages of 1,024 columns, of which each warp takes 128. Warps meet only at a tile's
// end.
//
// Memory: weights stream through a ring of stages in shared memory, and are hinted into L2 some
// stages before that. Neither depends on the input, so both start while the kernel ahead is still
// running. The input rows sit in shared memory. A norm's scale is applied to them on the way in,
// and its 1 / rms to the sums on the way out, so nothing waits for that reduction.
#include <algorithm>
#include <cstdlib>

#include "backend/cuda/kernels/gate.cuh"
#include "backend/cuda/kernels/gemv.h"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/primitives.cuh"
#include "backend/cuda/kernels/tune.h"

namespace sapwood::cuda {
namespace {

constexpr int kMaxRows = 8;
constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kTileRows = 8;
constexpr int kWarpColumns = 128;
constexpr int kStageColumns = kWarps * kWarpColumns;
constexpr int kRowVectors = kWarpColumns / 8;  // of 16 bytes

template <int kStages>
struct Shared {
  uint4 ring[kStages][kWarps][kTileRows][kRowVectors];
  float2 sums[2][kWarps][kWarpSize];  // of even and odd tiles, so that one barrier a tile is enough
  float squares[kMaxRows][kWarps];
};

// Two rows that one access reads together start in different halves of the banks.
constexpr int input_stride(int inputs) {
  return round_up(inputs, kStageColumns) + 32;
}

__device__ int swizzled(int row, int vector) {
  return vector ^ (row % 2 * 4);
}

// Walks over a block's stages.
struct Cursor {
  int row;  // the tile's first
  int column = 0;

  __device__ void advance(int inputs) {
    column += kStageColumns;
    if (column >= inputs) {
      column = 0;
      row += kTileRows;
    }
  }
};

__device__ const Bf16* weight_at(const Tensor& weights, int row, int column) {
  return static_cast<const Bf16*>(weights.data) + row * weights.stride + column;
}

__device__ void hint_stage(const Tensor& weights, Cursor at, int end_row) {
  static_assert(kWarps == kTileRows);
  if (lane_index() == 0 && at.row + warp_index() < end_row) {
    prefetch_to_l2(weight_at(weights, at.row + warp_index(), at.column),
                   2 * min(kStageColumns, weights.columns - at.column));
  }
}

__device__ void load_stage(const Tensor& weights, Cursor at, int end_row,
                           uint4 (&target)[kTileRows][kRowVectors], int evict) {
  if (at.row < end_row) {
    const int vector = lane_index() % kRowVectors;
    const int column = at.column + warp_index() * kWarpColumns + 8 * vector;
#pragma unroll
    for (int pair = 0; pair < kTileRows; pair += 2) {
      const int row = pair + lane_index() / kRowVectors;
      const bool present = at.row + row < end_row && column < weights.columns;
      const Bf16* source =
          present ? weight_at(weights, at.row + row, column) : weight_at(weights, 0, 0);
      if (evict) {
        uint64_t policy;
        asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
        asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(
                         shared_address(&target[row][swizzled(row, vector)])),
                     "l"(source), "r"(present ? 16 : 0), "l"(policy)
                     : "memory");
      } else {
        copy_async(&target[row][swizzled(row, vector)], source, present);
      }
    }
  }
  commit_copies();
}

// Fills `staged` with the input rows, zero beyond their width.
__device__ void stage_input(const Product& product, Bf16* staged,
                            float (&squares)[kMaxRows][kWarps]) {
  const Tensor& input = product.input;
  const int padded = round_up(input.columns, kStageColumns);
  for (int row = 0; row < input.rows; ++row) {
    Bf16* target = staged + row * input_stride(input.columns);
    if (!product.norm) {
      const Bf16* source = static_cast<const Bf16*>(input.data) + row * input.stride;
      for (int column = 8 * threadIdx.x; column < padded; column += 8 * kThreads) {
        const bool present = column < input.columns;
        copy_async(target + column, source + (present ? column : 0), present);
      }
      continue;
    }
    const float* source = static_cast<const float*>(input.data) + row * input.stride;
    float sum = 0;
    constexpr int kInFlight = 4;
    for (int first = 4 * threadIdx.x; first < padded; first += kInFlight * kStageColumns) {
      float4 values[kInFlight] = {};
      float4 scales[kInFlight] = {};
#pragma unroll
      for (int index = 0; index < kInFlight; ++index) {
        if (const int column = first + index * kStageColumns; column < input.columns) {
          values[index] = __ldcg(&vector_at<float4>(source + column));
          scales[index] = __ldg(&vector_at<float4>(product.norm.scale + column));
        }
      }
#pragma unroll
      for (int index = 0; index < kInFlight; ++index) {
        if (const int column = first + index * kStageColumns; column < padded) {
          sum += sum_of_squares(values[index]);
          vector_at<uint2>(target + column) = pack_four(values[index] * scales[index]);
        }
      }
    }
    sum = warp_reduce(sum, Sum{});
    if (lane_index() == 0) {
      squares[row][warp_index()] = sum;
    }
  }
  if (!product.norm) {
    commit_copies();
    await_copies<0>();
  }
  __syncthreads();
}

__device__ void store_output(const Product& product, int row, int column, float value) {
  const int64_t index = row * product.output.stride + column;
  if (product.output.dtype == DType::kBF16) {
    static_cast<Bf16*>(product.output.data)[index] = __float2bfloat16(value);
  } else if (product.accumulate) {
    // The only writer; an atomic merely spares the round trip of a load.
    atomicAdd(static_cast<float*>(product.output.data) + index, value);
  } else {
    static_cast<float*>(product.output.data)[index] = value;
  }
}

// One warp sums the warps' shares of a tile. Lane (g, t) has input row g and weight rows 2t, 2t
// + 1.
__device__ void finish_tile(const Product& product, int tile_row, float factor,
                            const float2 (&shares)[kWarps][kWarpSize]) {
  const int row = lane_index() / 4;
  const int column = tile_row + 2 * (lane_index() % 4);
  if (row >= product.input.rows || column >= product.weights.rows) {
    return;
  }
  float sums[2] = {};
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    sums[0] += shares[warp][lane_index()].x;
    sums[1] += shares[warp][lane_index()].y;
  }
  if (product.gate != Gate::kNone) {
    store_output(product, row, column / 2,
                 apply_gate(product.gate, sums[0] * factor, sums[1] * factor));
    return;
  }
#pragma unroll
  for (int index = 0; index < 2; ++index) {
    if (column + index < product.weights.rows) {
      const float bias = product.bias != nullptr ? product.bias[column + index] : 0;
      store_output(product, row, column + index, sums[index] * factor + bias);
    }
  }
}

template <int kStages>
__global__ void __launch_bounds__(kThreads)
    gemv_kernel(const __grid_constant__ Product product, int hint_stages, int early, int evict) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<kStages>*>(memory);
  Bf16* staged = reinterpret_cast<Bf16*>(&shared + 1);
  const Tensor& weights = product.weights;
  const int tiles = ceil_div(weights.rows, kTileRows);
  const int first_row = tiles * blockIdx.x / gridDim.x * kTileRows;
  const int end_row = min(weights.rows, tiles * (blockIdx.x + 1) / gridDim.x * kTileRows);

  if (product.norm && threadIdx.x == 0 && blockIdx.x == 0) {
    prefetch_to_l2(product.norm.scale, weights.columns * sizeof(float));
  }
  Cursor loaded{first_row};
  for (int stage = 0; stage < kStages; ++stage) {
    load_stage(weights, loaded, end_row, shared.ring[stage][warp_index()], evict);
    loaded.advance(weights.columns);
  }
  Cursor hinted = loaded;
  for (int stage = 0; stage < hint_stages; ++stage) {
    hint_stage(weights, hinted, end_row);
    hinted.advance(weights.columns);
  }

  await_inputs();
  // The successor starts its own reads just as ours run out.
  bool released = early || hinted.row >= end_row;
  if (released) {
    release_successor();
  }
  stage_input(product, staged, shared.squares);

  const int group = lane_index() / 4;  // names an input row, and a weight row
  const bool has_input = group < product.input.rows;
  float factor = 1;
  if (product.norm && has_input) {
    float squares = 0;
    for (const float share : shared.squares[group]) {
      squares += share;
    }
    factor = rsqrtf(squares / weights.columns + product.norm.epsilon);
  }
  const Bf16* input = staged + group * input_stride(weights.columns) + warp_index() * kWarpColumns;

  int stage = 0;
  for (int tile = 0; first_row + tile * kTileRows < end_row; ++tile) {
    float sums[2][4] = {};
    for (int column = 0; column < weights.columns; column += kStageColumns) {
      await_copies<kStages - 1>();
      __syncwarp();
#pragma unroll
      for (int first = 0; first < kRowVectors; first += 4) {
        const int vector = first + lane_index() % 4;
        const uint4 weight = shared.ring[stage][warp_index()][group][swizzled(group, vector)];
        const uint4 value = has_input ? vector_at<uint4>(input + column + 8 * vector) : uint4{};
        multiply_add(sums[0], {value.x, 0, value.y, 0}, {weight.x, weight.y});
        multiply_add(sums[1], {value.z, 0, value.w, 0}, {weight.z, weight.w});
      }
      __syncwarp();
      load_stage(weights, loaded, end_row, shared.ring[stage][warp_index()], evict);
      loaded.advance(weights.columns);
      if (hint_stages > 0) {
        hint_stage(weights, hinted, end_row);
      }
      hinted.advance(weights.columns);
      if (!released && hinted.row >= end_row) {
        release_successor();
        released = true;
      }
      stage = (stage + 1) % kStages;
    }
    auto& shares = shared.sums[tile % 2];
    shares[warp_index()][lane_index()] = {sums[0][0] + sums[1][0], sums[0][1] + sums[1][1]};
    __syncthreads();
    if (warp_index() == tile % kWarps) {
      finish_tile(product, first_row + tile * kTileRows, factor, shares);
    }
  }
}

int input_bytes(int inputs) {
  return input_stride(inputs) * sizeof(Bf16);
}

template <int kStages>
void launch_gemv(const Queue& queue, const Product& product) {
  const int tiles = ceil_div(product.weights.rows, kTileRows);
  const int shared_bytes =
      sizeof(Shared<kStages>) + product.input.rows * input_bytes(product.weights.columns);
  launch(queue, gemv_kernel<kStages>,
         {dim3(std::min(tiles, queue.multiprocessors * tune("GEMV_BLOCKS", 1))), kThreads,
          shared_bytes},
         product, tune("GEMV_HINT", 4), tune("GEMV_EARLY", 0), tune("GEMV_EVICT", 1));
}

}  // namespace

int gemv_max_rows(const Queue& queue, int inputs) {
  const int room = queue.max_shared_bytes - static_cast<int>(sizeof(Shared<4>));
  return std::min(tune("GEMV_ROWS", kMaxRows), room / input_bytes(inputs));
}

void gemv(const Queue& queue, const Product& product) {
  const int stages = tune("GEMV_STAGES", 4);
  if (stages == 2) {
    launch_gemv<2>(queue, product);
  } else if (stages == 3) {
    launch_gemv<3>(queue, product);
  } else {
    launch_gemv<4>(queue, product);
  }
}

}  // namespace sapwood::cuda
