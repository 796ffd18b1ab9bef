// Products with one small matrix for each head. Bound by reading the weights at small batches, and
// by moving the latents at large ones.
//
// Work: a warp keeps 16 KB of one head's weights in registers, fetched before its inputs are ready,
// and streams tiles of 16 tokens past them. The warps of a block share those tokens through L1.
#include "backend/cuda/kernels/latent.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kTileTokens = 16;
constexpr int kBlockTokens = 256;
constexpr int kMaxWarps = 8;

constexpr int warp_outputs(int padded_inputs) {
  return 8192 / padded_inputs;
}

template <int kInputs>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize)
    head_product_kernel(Tensor weights, int outputs, Tensor input, Tensor output) {
  constexpr int kTiles = warp_outputs(kInputs) / 8;
  constexpr int kVectors = kInputs / 32;
  const int inputs = weights.columns;
  const int head = blockIdx.y;
  const int group = lane_index() / 4;
  const int first_input = lane_index() % 4 * 8;
  const int first_output =
      (blockIdx.x * (blockDim.x / kWarpSize) + warp_index()) * warp_outputs(kInputs);
  const auto load = [&](const Bf16* row, int vector, bool present) {
    const int column = first_input + 32 * vector;
    return present && column < inputs ? vector_at<uint4>(row + column) : uint4{};
  };

  // Outputs are dealt to the tiles so that each lane ends up with adjacent ones.
  uint4 held[kTiles][kVectors];
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    const int row = first_output + group / 2 * 2 * kTiles + 2 * tile + group % 2;
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      held[tile][vector] = load(row_at<Bf16>(weights, head * outputs + row), vector, row < outputs);
    }
  }

  take_turn();
  const int own_output = first_output + lane_index() % 4 * 2 * kTiles;
  const int end = min(input.rows, static_cast<int>(blockIdx.z + 1) * kBlockTokens);
  for (int first = blockIdx.z * kBlockTokens; first < end; first += kTileTokens) {
    const int token = first + group;
    float sums[kTiles][4] = {};
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      const uint4 upper = load(row_at<Bf16>(input, token) + head * inputs, vector, token < end);
      const uint4 lower =
          load(row_at<Bf16>(input, token + 8) + head * inputs, vector, token + 8 < end);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        multiply_vectors(sums[tile], upper, lower, held[tile][vector]);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (token + 8 * half >= end || own_output >= outputs) {
        continue;
      }
      Bf16* target = row_at<Bf16>(output, token + 8 * half) + head * outputs + own_output;
      const auto pair = [&](int tile) {
        return pack_pair(sums[tile][2 * half], sums[tile][2 * half + 1]);
      };
      if constexpr (kTiles == 2) {
        vector_at<uint2>(target) = {pair(0), pair(1)};
      } else {
#pragma unroll
        for (int tile = 0; tile < kTiles; tile += 4) {
          vector_at<uint4>(target + 2 * tile) = {pair(tile), pair(tile + 1), pair(tile + 2),
                                                 pair(tile + 3)};
        }
      }
    }
  }
}

template <int kInputs>
void launch_product(const Queue& queue, Tensor weights, int heads, Tensor input, Tensor output) {
  const int outputs = weights.rows / heads;
  const int head_warps = ceil_div(outputs, warp_outputs(kInputs));
  // Few tokens leave nothing to share, so the weights are spread over more multiprocessors.
  const bool is_small = input.rows <= kBlockTokens;
  const int warps = std::min(head_warps, is_small ? 2 : kMaxWarps);
  const Grid grid{
      .blocks = dim3(ceil_div(head_warps, warps), heads, ceil_div(input.rows, kBlockTokens)),
      .threads = warps * kWarpSize,
      .shares_multiprocessor = is_small};
  launch(queue, head_product_kernel<kInputs>, grid, weights, outputs, input, output);
}

}  // namespace

void head_product(const Queue& queue, Tensor weights, int heads, Tensor input, Tensor output) {
  (weights.columns <= 128 ? launch_product<128>
   : weights.columns <= 256
       ? launch_product<256>
       : launch_product<kMaxHeadProductInputs>)(queue, weights, heads, input, output);
}

}  // namespace sapwood::cuda
