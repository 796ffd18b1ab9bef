// One block for each row, threads striding over its columns. All are bound by memory bandwidth, or
// at small batches by the latency of a launch.
#include "backend/cuda/kernels/columns.cuh"
#include "backend/cuda/kernels/gate.cuh"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/primitives.cuh"
#include "backend/cuda/kernels/row_norm.cuh"
#include "backend/cuda/kernels/rows.h"

namespace sapwood::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void embed_kernel(Tensor table, float scale, const TokenId* tokens, Tensor output) {
  take_turn();
  const Bf16* source = row_of<Bf16>(table, tokens[blockIdx.x]);
  for (int column = 4 * threadIdx.x; column < output.columns; column += 4 * blockDim.x) {
    store_four(output, blockIdx.x, column, unpack_four(vector_at<uint2>(source + column)) * scale);
  }
}

__global__ void normalize_kernel(Norm norm, Tensor input, Tensor output, bool accumulate,
                                 bool releases_early) {
  if (releases_early) {
    release_successor();
  }
  const RowNorm row_norm(norm, input.columns);
  take_turn();
  row_norm.apply(row_of<float>(input, blockIdx.x), [&](int column, float4 normalized) {
    store_four(output, blockIdx.x, column, normalized, accumulate);
  });
}

__global__ void gather_kernel(Tensor input, const int32_t* indices, Tensor output) {
  take_turn();
  const float* source = row_of<float>(input, indices != nullptr ? indices[blockIdx.x] : blockIdx.x);
  for (int column = threadIdx.x; column < input.columns; column += blockDim.x) {
    if (output.dtype == DType::kBF16) {
      row_of<Bf16>(output, blockIdx.x)[column] = __float2bfloat16(source[column]);
    } else {
      row_of<float>(output, blockIdx.x)[column] = source[column];
    }
  }
}

// The kernels below also split columns over blockIdx.y, since their rows are long.
__device__ int wide_column() {
  return blockIdx.y * kThreads + threadIdx.x;
}

Grid wide_grid(int rows, int threads_per_row) {
  return {dim3(rows, ceil_div(threads_per_row, kThreads)), kThreads};
}

__global__ void soft_cap_kernel(Tensor logits, float cap) {
  take_turn();
  if (wide_column() < logits.columns) {
    float& logit = row_of<float>(logits, blockIdx.x)[wide_column()];
    logit = cap * tanhf(logit / cap);
  }
}

__global__ void gate_pairs_kernel(Gate gate, Tensor pairs, Tensor output) {
  take_turn();
  const int column = 8 * wide_column();
  if (column >= output.columns) {
    return;
  }
  const auto gated = [gate](uint32_t first, uint32_t second) {
    const float2 low = unpack_pair(first);
    const float2 high = unpack_pair(second);
    return pack_pair(apply_gate(gate, low.x, low.y), apply_gate(gate, high.x, high.y));
  };
  const uint4* source = &vector_at<uint4>(row_of<Bf16>(pairs, blockIdx.x) + 2 * column);
  const uint4 low = source[0];
  const uint4 high = source[1];
  vector_at<uint4>(row_of<Bf16>(output, blockIdx.x) + column) = {
      gated(low.x, low.y), gated(low.z, low.w), gated(high.x, high.y), gated(high.z, high.w)};
}

__global__ void spread_bias_kernel(const float* bias, Tensor output, bool accumulate) {
  take_turn();
  const int column = wide_column();
  if (column >= output.columns) {
    return;
  }
  if (output.dtype == DType::kBF16) {
    row_of<Bf16>(output, blockIdx.x)[column] = __float2bfloat16(bias[column]);
  } else {
    float& target = row_of<float>(output, blockIdx.x)[column];
    target = accumulate ? target + bias[column] : bias[column];
  }
}

__global__ void fill_noise_kernel(RandomFill fill, Tensor output) {
  take_turn();
  for (int column = threadIdx.x; column < output.columns; column += kThreads) {
    const uint64_t index = static_cast<uint64_t>(blockIdx.x) * output.columns + column;
    row_of<Bf16>(output, blockIdx.x)[column] = __float2bfloat16(fill.at(index));
  }
}

// Never releases early: its successor may take what it copies for an old plan.
__global__ void copy_words_kernel(const uint32_t* source, uint32_t* target, int count) {
  await_inputs();
  if (wide_column() < count) {
    target[wide_column()] = source[wide_column()];
  }
}

}  // namespace

void embed(const Queue& queue, Tensor table, float scale, const TokenId* tokens, Tensor output) {
  launch(queue, embed_kernel, {dim3(output.rows), 2 * kThreads}, table, scale, tokens, output);
}

void normalize(const Queue& queue, const Norm& norm, Tensor input, Tensor output, bool accumulate) {
  const Grid grid{
      .blocks = dim3(input.rows), .threads = kNormThreads, .shares_multiprocessor = false};
  launch(queue, normalize_kernel, grid, norm, input, output, accumulate, false);
}

void normalize_input(const Queue& queue, const Norm& norm, Tensor input, Tensor output) {
  const bool is_small = input.rows <= queue.multiprocessors;
  const Grid grid{
      .blocks = dim3(input.rows), .threads = kNormThreads, .shares_multiprocessor = is_small};
  launch(queue, normalize_kernel, grid, norm, input, output, false, is_small);
}

void gather(const Queue& queue, Tensor input, const int32_t* indices, Tensor output) {
  launch(queue, gather_kernel, {dim3(output.rows), 4 * kThreads}, input, indices, output);
}

void soft_cap(const Queue& queue, Tensor logits, float cap) {
  launch(queue, soft_cap_kernel, wide_grid(logits.rows, logits.columns), logits, cap);
}

void gate_pairs(const Queue& queue, Gate gate, Tensor pairs, Tensor output) {
  Grid grid = wide_grid(output.rows, output.columns / 8);
  grid.shares_multiprocessor = false;
  launch(queue, gate_pairs_kernel, grid, gate, pairs, output);
}

void spread_bias(const Queue& queue, const float* bias, Tensor output, bool accumulate) {
  launch(queue, spread_bias_kernel, wide_grid(output.rows, output.columns), bias, output,
         accumulate);
}

void fill_noise(const Queue& queue, const RandomFill& fill, Tensor output) {
  launch(queue, fill_noise_kernel, {dim3(output.rows), kThreads}, fill, output);
}

void copy_words(const Queue& queue, const void* source, void* target, int count) {
  launch(queue, copy_words_kernel, wide_grid(1, count), static_cast<const uint32_t*>(source),
         static_cast<uint32_t*>(target), count);
}

}  // namespace sapwood::cuda
