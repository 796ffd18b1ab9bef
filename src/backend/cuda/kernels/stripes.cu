// Deals out and merges the attention of stripes. In both, a thread takes 16 bytes of a row of the
// result. Bound by latency in decoding, and by memory for a prompt.
#include "backend/cuda/kernels/heads.cuh"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/stripes.h"

namespace sapwood::cuda {
namespace {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads)
    deal_stripe_kernel(const __grid_constant__ DealArguments deal) {
  const int tokens = deal.partials.rows;
  const int token = blockIdx.x % tokens;
  const int rank = (deal.first_rank + blockIdx.x / tokens) % (gridDim.x / tokens);
  const int index = blockIdx.y * kThreads + threadIdx.x;
  take_turn();
  if (const int width = deal.dealt_partials.columns; 8 * index < width) {
    vector_at<uint4>(row_of<Bf16>(deal.dealt_partials, blockIdx.x) + 8 * index) =
        vector_at<uint4>(row_of<Bf16>(deal.partials, token) + rank * width + 8 * index);
  }
  if (const int heads = deal.dealt_log_totals.columns; index < heads) {
    row_of<float>(deal.dealt_log_totals, blockIdx.x)[index] =
        row_of<float>(deal.log_totals, token)[rank * heads + index];
  }
}

__global__ void __launch_bounds__(kThreads)
    merge_stripes_kernel(Tensor partials, Tensor log_totals, Tensor output) {
  const int column = 8 * (blockIdx.y * kThreads + threadIdx.x);
  const int head = column / (output.columns / log_totals.columns);
  take_turn();
  if (column >= output.columns) {
    return;
  }
  Octet sum;
  float peak = kNoScore;
  float mass = 0;
#pragma unroll 4
  for (int row = blockIdx.x; row < partials.rows; row += output.rows) {
    const float log_mass = row_of<float>(log_totals, row)[head] * kLog2E;
    const uint4 partial = vector_at<uint4>(row_of<Bf16>(partials, row) + column);
    const float higher = fmaxf(peak, log_mass);
    const float decay = fast_exp2(peak - higher);
    const float weight = fast_exp2(log_mass - higher);
    sum = sum * decay + Octet::unpack(weight > 0 ? partial : uint4{}) * weight;
    mass = mass * decay + weight;
    peak = higher;
  }
  vector_at<uint4>(row_of<Bf16>(output, blockIdx.x) + column) = (sum * __fdividef(1, mass)).pack();
}

Grid grid_for(const Tensor& result) {
  return {dim3(result.rows, ceil_div(result.columns / 8, kThreads)), kThreads};
}

}  // namespace

void deal_stripe(const Queue& queue, const DealArguments& arguments) {
  launch(queue, deal_stripe_kernel, grid_for(arguments.dealt_partials), arguments);
}

void merge_stripes(const Queue& queue, Tensor partials, Tensor log_totals, Tensor output) {
  launch(queue, merge_stripes_kernel, grid_for(output), partials, log_totals, output);
}

}  // namespace sapwood::cuda
