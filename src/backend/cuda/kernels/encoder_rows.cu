// An encoder's passes over rows of activations, all bound by memory.
//
// Work: a warp takes a row, which suits the widths of encoders and needs no barrier. Pooling alone
// gives a block some columns of a segment.
#include "backend/cuda/kernels/columns.cuh"
#include "backend/cuda/kernels/encoder.h"
#include "backend/cuda/kernels/gate.cuh"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/primitives.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;

Grid warp_per_row(int rows) {
  return {
      .blocks = dim3(ceil_div(rows, kWarps)), .threads = kThreads, .shares_multiprocessor = false};
}

__device__ int own_row() {
  return blockIdx.x * kWarps + warp_index();
}

__device__ float4 all(float value) {
  return {value, value, value, value};
}

// The second and third pass find the row in L1.
__global__ void layer_norm_kernel(const __grid_constant__ LayerNormArguments arguments) {
  take_turn();
  const int row = own_row();
  if (row >= arguments.input.rows) {
    return;
  }
  const int width = arguments.input.columns;
  const float* input = row_of<float>(arguments.input, row);
  const auto for_each_vector = [&](auto visit) {
#pragma unroll 4
    for (int column = 4 * lane_index(); column < width; column += 4 * kWarpSize) {
      visit(column, vector_at<float4>(input + column));
    }
  };
  float sum = 0;
  for_each_vector([&](int, float4 values) { sum += values.x + values.y + values.z + values.w; });
  const float4 shift = all(-warp_reduce(sum, Sum{}) / width);
  float squares = 0;
  for_each_vector([&](int, float4 values) { squares += sum_of_squares(values + shift); });
  const LayerNorm& norm = arguments.norm;
  const float factor = rsqrtf(warp_reduce(squares, Sum{}) / width + norm.epsilon);
  for_each_vector([&](int column, float4 values) {
    const float4 normed = (values + shift) * factor * vector_at<float4>(norm.scale + column) +
                          vector_at<float4>(norm.bias + column);
    store_four(arguments.output, row, column, normed);
    if (arguments.copy.rows > 0) {
      store_four(arguments.copy, row, column, normed);
    }
  });
}

__device__ float apply(Nonlinearity kind, float x) {
  if (kind == Nonlinearity::kGelu) {
    return 0.5F * x * (1 + erff(0.70710678F * x));
  }
  if (kind == Nonlinearity::kRelu) {
    return fmaxf(x, 0);
  }
  // The others are x * sigmoid(slope * x).
  const float slope = kind == Nonlinearity::kGeluTanh    ? kGeluLinear + kGeluCubic * x * x
                      : kind == Nonlinearity::kQuickGelu ? 1.702F
                                                         : 1;
  return __fdividef(x, 1 + fast_exp2(-kLog2E * slope * x));
}

__global__ void nonlinearity_kernel(Nonlinearity kind, Tensor rows) {
  take_turn();
  if (own_row() >= rows.rows) {
    return;
  }
  const auto apply_to_pair = [kind](uint32_t packed) {
    const float2 pair = unpack_pair(packed);
    return pack_pair(apply(kind, pair.x), apply(kind, pair.y));
  };
#pragma unroll 2
  for (int column = 8 * lane_index(); column < rows.columns; column += 8 * kWarpSize) {
    uint4& place = vector_at<uint4>(row_of<Bf16>(rows, own_row()) + column);
    const uint4 pairs = place;
    place = {apply_to_pair(pairs.x), apply_to_pair(pairs.y), apply_to_pair(pairs.z),
             apply_to_pair(pairs.w)};
  }
}

__global__ void table_kernel(const __grid_constant__ TableArguments arguments) {
  take_turn();
  if (own_row() >= arguments.sum.rows) {
    return;
  }
  const float* entry = row_of<float>(arguments.table, arguments.indices[own_row()]);
  for (int column = 4 * lane_index(); column < arguments.sum.columns; column += 4 * kWarpSize) {
    float4& sum = vector_at<float4>(row_of<float>(arguments.sum, own_row()) + column);
    sum = sum + vector_at<float4>(entry + column);
  }
}

__global__ void rotation_kernel(EncoderSpec spec, Tensor angles, Tensor qkv) {
  take_turn();
  if (own_row() >= qkv.rows) {
    return;
  }
  const int pairs = angles.columns / 2;
  const float* cosines = row_of<float>(angles, own_row());
  const int fours = pairs / 4;
#pragma unroll 3
  for (int index = lane_index(); index < 2 * spec.heads * fours; index += kWarpSize) {
    const int pair = index % fours * 4;
    Bf16* head = row_of<Bf16>(qkv, own_row()) + index / fours * spec.head_size;
    const float4 first = unpack_four(vector_at<uint2>(head + pair));
    const float4 second = unpack_four(vector_at<uint2>(head + pairs + pair));
    const float4 cosine = vector_at<float4>(cosines + pair);
    const float4 sine = vector_at<float4>(cosines + pairs + pair);
    vector_at<uint2>(head + pair) = pack_four(first * cosine + second * sine * -1);
    vector_at<uint2>(head + pairs + pair) = pack_four(second * cosine + first * sine);
  }
}

__global__ void pooling_kernel(const __grid_constant__ PoolingArguments arguments) {
  take_turn();
  const int column = blockIdx.y * kThreads + threadIdx.x;
  if (column >= arguments.output.columns) {
    return;
  }
  const Pooling kind = arguments.kind;
  const int first = arguments.segments.starts[blockIdx.x];
  const int count = arguments.segments.starts[blockIdx.x + 1] - first;
  const auto value_of = [&](int index) {
    return row_of<float>(arguments.input, first + index)[column];
  };
  float pooled = kind == Pooling::kMax ? -INFINITY : 0;
  if (kind == Pooling::kFirst || kind == Pooling::kLast) {
    pooled = value_of(kind == Pooling::kFirst ? 0 : count - 1);
  } else {
    const float root = sqrtf(count);
#pragma unroll 8
    for (int index = 0; index < count; ++index) {
      const float value = value_of(index);
      pooled = kind == Pooling::kMax
                   ? fmaxf(pooled, value)
                   : fmaf(pooling_weight(kind, index, count, root), value, pooled);
    }
  }
  row_of<float>(arguments.output, blockIdx.x)[column] = pooled;
}

}  // namespace

void layer_normalize(const Queue& queue, const LayerNormArguments& arguments) {
  launch(queue, layer_norm_kernel, warp_per_row(arguments.input.rows), arguments);
}

void apply_nonlinearity(const Queue& queue, const NonlinearityArguments& arguments) {
  launch(queue, nonlinearity_kernel, warp_per_row(arguments.rows.rows), arguments.kind,
         arguments.rows);
}

void add_table_rows(const Queue& queue, const TableArguments& arguments) {
  launch(queue, table_kernel, warp_per_row(arguments.sum.rows), arguments);
}

void rotate_heads(const Queue& queue, const EncoderSpec& spec, Tensor angles, Tensor qkv) {
  SAPWOOD_CHECK(angles.columns % 8 == 0);
  launch(queue, rotation_kernel, warp_per_row(qkv.rows), spec, angles, qkv);
}

void pool_segments(const Queue& queue, const PoolingArguments& arguments) {
  const dim3 blocks(arguments.segments.count, ceil_div(arguments.output.columns, kThreads));
  launch(queue, pooling_kernel,
         {.blocks = blocks, .threads = kThreads, .shares_multiprocessor = false}, arguments);
}

}  // namespace sapwood::cuda
