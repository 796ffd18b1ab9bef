// Products with one small matrix for each head. Bound by reading the weights at small batches, and
// by moving the latents at large ones.
//
// Work: a warp keeps 16 KB of one head's weights in registers, fetched before its inputs are ready.
// A block streams tiles of 16 tokens past its warps, through a ring in shared memory.
#include "backend/cuda/kernels/latent.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kTileTokens = 16;
constexpr int kMaxBlockTokens = 512;
constexpr int kMaxWarps = 8;
constexpr int kMaxStages = 4;

// Four more vectors put neighbouring rows in different banks.
template <int kInputs>
using Tile = uint4[kTileTokens][kInputs / 8 + 4];

struct HeadProblem {
  Tensor weights;
  Tensor input;
  Tensor output;
  int outputs;  // of one head
  int block_tokens;
};

// Outputs are dealt to the columns of the matrix instruction so that a lane ends up with runs of
// adjacent ones.
template <int kInputs>
class WarpWeights {
 public:
  static constexpr int kOutputs = 8192 / kInputs;

  __device__ explicit WarpWeights(const HeadProblem& problem)
      : first_((blockIdx.x * (blockDim.x / kWarpSize) + warp_index()) * kOutputs) {
    const int column = lane_index() / 4;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int output = min(output_of(tile, column / 2) + column % 2, problem.outputs - 1);
      const Bf16* row = row_of<Bf16>(problem.weights, blockIdx.y * problem.outputs + output);
#pragma unroll
      for (int vector = 0; vector < kVectors; ++vector) {
        // Inputs beyond the last are zeros, so any weights do for them.
        const int input = min(32 * vector + lane_index() % 4 * 8, problem.weights.columns - 8);
        held_[tile][vector] = vector_at<uint4>(row + input);
      }
    }
  }

  __device__ void multiply(const HeadProblem& problem, const Tile<kInputs>& tokens,
                           int first_token) const {
    const int row = lane_index() / 4;
    float sums[kTiles][4] = {};
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      const uint4 upper = tokens[row][4 * vector + lane_index() % 4];
      const uint4 lower = tokens[row + 8][4 * vector + lane_index() % 4];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        multiply_vectors(sums[tile], upper, lower, held_[tile][vector]);
      }
    }
#pragma unroll
    for (int index = 0; index < 2 * kTiles / kRunTiles; ++index) {
      const int half = index % 2;
      const int tile = index / 2 * kRunTiles;
      const int token = first_token + row + 8 * half;
      const int output = output_of(tile, lane_index() % 4);
      if (token < problem.output.rows && output < problem.outputs) {
        Bf16* target = row_of<Bf16>(problem.output, token) + blockIdx.y * problem.outputs + output;
        const auto pair = [&](int next) {
          return pack_pair(sums[tile + next][2 * half], sums[tile + next][2 * half + 1]);
        };
        if constexpr (kRunTiles == 2) {
          vector_at<uint2>(target) = {pair(0), pair(1)};
        } else {
          vector_at<uint4>(target) = {pair(0), pair(1), pair(2), pair(3)};
        }
      }
    }
  }

 private:
  static constexpr int kTiles = kOutputs / 8;
  static constexpr int kRunTiles = std::min(kTiles, 4);
  static constexpr int kVectors = kInputs / 32;

  // The first output of one of a tile's four pairs of columns.
  __device__ int output_of(int tile, int pair) const {
    return first_ + 2 * ((tile / kRunTiles * 4 + pair) * kRunTiles + tile % kRunTiles);
  }

  int first_;
  uint4 held_[kTiles][kVectors];
};

template <int kInputs>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize)
    head_product_kernel(const __grid_constant__ HeadProblem problem) {
  extern __shared__ uint4 memory[];
  auto* ring = reinterpret_cast<Tile<kInputs>*>(memory);
  const WarpWeights<kInputs> weights(problem);
  const int inputs = problem.weights.columns;
  const int begin = blockIdx.z * problem.block_tokens;
  const int tokens = min(problem.block_tokens, problem.input.rows - begin);
  // Rows beyond the last token stay as they are, since nothing is stored from them.
  const auto fetch = [&](int tile) {
    const int vectors = min(kTileTokens, tokens - tile * kTileTokens) * (kInputs / 8);
    for (int index = threadIdx.x; index < vectors; index += blockDim.x) {
      const int row = index / (kInputs / 8);
      const int column = index % (kInputs / 8) * 8;
      const Bf16* source = row_of<Bf16>(problem.input, begin + tile * kTileTokens + row);
      copy_async(&ring[tile % kMaxStages][row][column / 8],
                 source + blockIdx.y * inputs + min(column, inputs - 8), column < inputs);
    }
    commit_copies();
  };

  take_turn();
  for (int tile = 0; tile < kMaxStages - 1; ++tile) {
    fetch(tile);
  }
  for (int tile = 0; tile * kTileTokens < tokens; ++tile) {
    await_copies<kMaxStages - 2>();
    __syncthreads();
    fetch(tile + kMaxStages - 1);
    weights.multiply(problem, ring[tile % kMaxStages], begin + tile * kTileTokens);
  }
}

template <int kInputs>
void launch_product(const Queue& queue, Tensor weights, int heads, Tensor input, Tensor output) {
  const int outputs = weights.rows / heads;
  const int head_warps = ceil_div(outputs, WarpWeights<kInputs>::kOutputs);
  // A single tile leaves little to share, so the weights are spread over more multiprocessors.
  const bool is_small = input.rows <= kTileTokens;
  const int warps = std::min(head_warps, is_small ? 2 : kMaxWarps);
  const int head_blocks = ceil_div(head_warps, warps);
  const int token_blocks = std::max(queue.multiprocessors / (heads * head_blocks), 1);
  const int block_tokens =
      std::min(round_up(ceil_div(input.rows, token_blocks), kTileTokens), kMaxBlockTokens);
  const int stages = std::min(block_tokens / kTileTokens, kMaxStages);
  const Grid grid{.blocks = dim3(head_blocks, heads, ceil_div(input.rows, block_tokens)),
                  .threads = warps * kWarpSize,
                  .shared_bytes = static_cast<int>(stages * sizeof(Tile<kInputs>)),
                  .shares_multiprocessor = is_small};
  launch(queue, head_product_kernel<kInputs>, grid,
         {weights, input, output, outputs, block_tokens});
}

}  // namespace

void head_product(const Queue& queue, Tensor weights, int heads, Tensor input, Tensor output) {
  const auto launch_for_inputs = weights.columns <= 128   ? launch_product<128>
                                 : weights.columns <= 256 ? launch_product<256>
                                                          : launch_product<kMaxHeadProductInputs>;
  launch_for_inputs(queue, weights, heads, input, output);
}

}  // namespace sapwood::cuda
