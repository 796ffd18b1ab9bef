// A block takes one pair of a token and an expert, four columns to a thread. Bound by memory.
#include "backend/cuda/kernels/gate.cuh"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/open_experts.h"

namespace sapwood::cuda {
namespace {

constexpr int kThreads = 128;

__global__ void activate_pairs_kernel(const __grid_constant__ PairActivation job) {
  take_turn();
  const int row = job.pair_rows[blockIdx.x];
  const int token = blockIdx.x / job.slots;
  const int slot = blockIdx.x % job.slots;
  const int width = job.inner.columns;
  const bool is_open = job.opening.terms.rows > 0;
  const auto load = [&](int column) {
    const float4 sums = unpack_four(vector_at<uint2>(row_of<Bf16>(job.projected, row) + column));
    const Bf16* terms = row_of<Bf16>(job.opening.terms, token) + slot * job.projected.columns;
    return is_open ? sums + unpack_four(vector_at<uint2>(terms + column)) : sums;
  };
  for (int column = 4 * threadIdx.x; row >= 0 && column < width; column += 4 * kThreads) {
    const float4 first = load(column);
    uint2 results = relu2_four(first);
    if (job.activation.gated()) {
      results = swiglu_four(job.activation, first, load(width + column));
    }
    vector_at<uint2>(row_of<Bf16>(job.inner, row) + column) = results;
    if (is_open) {
      vector_at<uint2>(row_of<Bf16>(job.opening.inner, token) + slot * width + column) = results;
    }
  }
}

}  // namespace

void activate_pairs(const Queue& queue, const PairActivation& job) {
  launch(queue, activate_pairs_kernel, {dim3(job.inner.rows), kThreads}, job);
}

}  // namespace sapwood::cuda
