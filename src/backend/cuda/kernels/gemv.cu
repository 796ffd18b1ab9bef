// Bound by reading the weights once, so the aim is that memory never idles, not even between
// kernels.
//
// Work: as in weight_stream.cuh, a tile at a time. Warps meet only once in 8 tiles, to sum one tile
// each.
//
// Memory: weights stream through a ring of stages in shared memory, which fills while the kernel
// ahead is still running. The input rows sit in shared memory too. A norm's scale is applied to
// them on the way in, and its 1 / rms to the sums on the way out, so nothing waits for that
// reduction.
#include <algorithm>

#include "backend/cuda/kernels/gemv.h"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/product.cuh"
#include "backend/cuda/kernels/weight_stream.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kMaxRows = 4;  // from there on, staging the input takes longer than streaming it
constexpr int kLeastStages = 4;

// What a block keeps for each input row. The row's bfloat16 values follow it.
struct alignas(16) RowState {
  // [round % 2][tile][warp][pair of weight rows]: with two rounds, one barrier for each is enough.
  float2 shares[2][kWarps][kWarps][kTileRows / 2];
  float squares[kWarps];

  // Two rows that one access reads together start in different halves of the banks.
  static constexpr int bytes(int inputs) {
    return round_up(static_cast<int>(sizeof(RowState)), 128) + 2 * round_up(inputs, kStageColumns) +
           64;
  }

  __device__ static RowState& of(void* memory, int row, int inputs) {
    return *reinterpret_cast<RowState*>(static_cast<char*>(memory) + row * bytes(inputs));
  }

  __device__ Bf16* warp_values() {
    return reinterpret_cast<Bf16*>(this + 1) + warp_index() * kWarpColumns;
  }
};

// Walks a warp over its share of the block's weights.
class WeightStream {
 public:
  __device__ WeightStream(const Tensor& weights, const TileRun& run)
      : weights_(weights), row_(run.first_tile * kTileRows), end_row_(run.end_row) {}

  __device__ void load_next(WarpStage& target) {
    if (row_ < end_row_) {
      target.load(weights_, row_, end_row_, column_, read_once_policy());
    }
    commit_copies();
    column_ += kStageColumns;
    if (column_ >= weights_.columns) {
      column_ = 0;
      row_ += kTileRows;
    }
  }

 private:
  const Tensor& weights_;
  int row_;
  int end_row_;
  int column_ = 0;
};

// Each warp stages the columns that it will use, with zeros beyond the row's end.
__device__ void stage_plain(const Tensor& input, int row, RowState& state) {
  const int own = warp_index() * kWarpColumns;
  const Bf16* source = static_cast<const Bf16*>(input.data) + row * input.stride;
  for (int first = lane_index() / kRowVectors * kStageColumns; first < input.columns;
       first += 2 * kStageColumns) {
    const int column = first + lane_index() % kRowVectors * 8;
    const bool present = own + column < input.columns;
    copy_async(state.warp_values() + column, source + (present ? own + column : 0), present);
  }
}

__device__ void stage_scaled(const Tensor& input, const Norm& norm, int row, RowState& state) {
  constexpr int kInFlight = 4;
  const float* source = static_cast<const float*>(input.data) + row * input.stride;
  float squares = 0;
  for (int first = 0; first < input.columns; first += kInFlight * kStageColumns) {
    float4 values[kInFlight] = {};
    float4 scales[kInFlight] = {};
#pragma unroll
    for (int index = 0; index < kInFlight; ++index) {
      if (const int column = first + index * kStageColumns + 4 * threadIdx.x;
          column < input.columns) {
        values[index] = __ldcg(&vector_at<float4>(source + column));
        scales[index] = __ldg(&vector_at<float4>(norm.scale + column));
      }
    }
#pragma unroll
    for (int index = 0; index < kInFlight; ++index) {
      if (const int column = first + index * kStageColumns; column < input.columns) {
        squares += sum_of_squares(values[index]);
        vector_at<uint2>(state.warp_values() + column + 4 * lane_index()) =
            pack_four(values[index] * scales[index]);
      }
    }
  }
  squares = warp_reduce(squares, Sum{});
  if (lane_index() == 0) {
    state.squares[warp_index()] = squares;
  }
}

// Sums the warps' shares of this warp's tile, for one input row and weight rows `column` and the
// next.
__device__ void finish_pair(const Product& product, const RowState& state, int round, int row,
                            int column) {
  float sums[2] = {};
  float squares = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    const float2 share = state.shares[round % 2][warp_index()][warp][lane_index() % 4];
    sums[0] += share.x;
    sums[1] += share.y;
    squares += product.norm ? state.squares[warp] : 0;
  }
  const float factor =
      product.norm ? rsqrtf(__fdividef(squares, product.input.columns) + product.norm.epsilon) : 1;
  store_pair(product, row, column, {sums[0] * factor, sums[1] * factor});
}

template <int kStages>
__global__ void __launch_bounds__(kThreads)
    gemv_kernel(const __grid_constant__ Product product, int ring_stages) {
  extern __shared__ uint4 memory[];
  Stage* ring = reinterpret_cast<Stage*>(memory);
  void* row_states = ring + ring_stages;
  const int inputs = product.weights.columns;
  const TileRun run(product.weights);

  release_successor();
  if (product.norm && threadIdx.x == 0 && blockIdx.x == 0) {
    prefetch_to_l2(product.norm.scale, inputs * sizeof(float));
  }
  WeightStream stream(product.weights, run);
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) {
    stream.load_next(ring[stage][warp_index()]);
  }

  await_inputs();
#pragma unroll 1
  for (int row = 0; row < product.input.rows; ++row) {
    RowState& state = RowState::of(row_states, row, inputs);
    product.norm ? stage_scaled(product.input, product.norm, row, state)
                 : stage_plain(product.input, row, state);
  }
  if (!product.norm) {
    commit_copies();
    await_copies<0>();
  }

  const int group = lane_index() / 4;  // names an input row, and a weight row
  const bool has_input = group < product.input.rows;
  RowState& state = RowState::of(row_states, group, inputs);
  int stage = 0;
  for (int tile = 0; tile < run.tiles; ++tile) {
    float sums[2][4] = {};
    for (int column = 0; column < inputs; column += kStageColumns) {
      await_copies<kStages - 1>();
      __syncwarp();
#pragma unroll
      for (int first = 0; first < kRowVectors; first += 4) {
        const int vector = first + lane_index() % 4;
        const uint4 weight = ring[stage][warp_index()].at(group, vector);
        const uint4 value =
            has_input ? vector_at<uint4>(state.warp_values() + column + 8 * vector) : uint4{};
        multiply_add(sums[0], {value.x, 0, value.y, 0}, {weight.x, weight.y});
        multiply_add(sums[1], {value.z, 0, value.w, 0}, {weight.z, weight.w});
      }
      __syncwarp();
      stream.load_next(ring[stage][warp_index()]);
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
    const int round = tile / kWarps;
    if (has_input) {
      state.shares[round % 2][tile % kWarps][warp_index()][lane_index() % 4] = {
          sums[0][0] + sums[1][0], sums[0][1] + sums[1][1]};
    }
    if (tile % kWarps == kWarps - 1 || tile == run.tiles - 1) {
      __syncthreads();
      const int column =
          (run.first_tile + round * kWarps + warp_index()) * kTileRows + lane_index() % 4 * 2;
      if (has_input && column < run.end_row) {
        finish_pair(product, state, round, group, column);
      }
    }
  }
}

// Launches, unless the ring would leave no room for the input.
template <int kStages>
bool try_launch(const Queue& queue, const Product& product) {
  const StreamShape shape(queue, product.weights);
  const int ring_stages = std::min(kStages, shape.tiles * shape.tile_stages);
  const int shared_bytes =
      ring_stages * sizeof(Stage) + product.input.rows * RowState::bytes(product.weights.columns);
  if (shared_bytes > queue.max_shared_bytes) {
    return false;
  }
  launch(queue, gemv_kernel<kStages>, {dim3(shape.blocks), kThreads, shared_bytes}, product,
         ring_stages);
  return true;
}

}  // namespace

int gemv_max_rows(const Queue& queue, int inputs) {
  const int room = queue.max_shared_bytes - kLeastStages * static_cast<int>(sizeof(Stage));
  return std::min(kMaxRows, room / RowState::bytes(inputs));
}

void gemv(const Queue& queue, const Product& product) {
  SAPWOOD_CHECK((wants_deep_ring(product.weights) && try_launch<11>(queue, product)) ||
                try_launch<8>(queue, product) || try_launch<kLeastStages>(queue, product));
}

}  // namespace sapwood::cuda
