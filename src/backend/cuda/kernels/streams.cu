// Hyper-connections. Weighing is bound by the latency of its rounds, and mixing by memory.
#include "backend/cuda/kernels/columns.cuh"
#include "backend/cuda/kernels/gate.cuh"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/streams.h"

namespace sapwood::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kSide = StreamWeightsSpec::kMaxStreams;
constexpr int kTokenLanes = kSide * kSide;
static_assert(kWarpSize % kTokenLanes == 0);

// A lane for each entry of a token's carrying matrix, which is padded with zeros.
__global__ void weigh_streams_kernel(StreamWeightsSpec spec, Tensor logits, Tensor reading,
                                     Tensor writing) {
  take_turn();
  const int token = (blockIdx.x * kThreads + threadIdx.x) / kTokenLanes;
  const int streams = spec.streams;
  const int from = threadIdx.x / kSide % kSide;
  const int to = threadIdx.x % kSide;
  const bool present = token < logits.rows && from < streams && to < streams;
  const auto logit = [&](int index) {
    return *element_at<float>(logits, token, index) * spec.scales[index] + spec.bases[index];
  };
  const auto divided = [&](float weight, float sum) {
    return present ? __fdividef(weight, sum) : 0;
  };

  float carry = present ? logit((2 + from) * streams + to) : -INFINITY;
  carry -= warp_reduce<1, kSide>(carry, Max{});
  carry = present ? __expf(carry) : 0;
  carry = divided(carry, warp_reduce<1, kSide>(carry, Sum{})) + (present ? spec.epsilon : 0);
  for (int round = 0; round < spec.rounds; ++round) {
    if (round > 0) {
      carry = divided(carry, warp_reduce<1, kSide>(carry, Sum{}) + spec.epsilon);
    }
    carry = divided(carry, warp_reduce<kSide, kTokenLanes>(carry, Sum{}) + spec.epsilon);
  }
  if (!present) {
    return;
  }
  float* weights = element_at<float>(writing, token, to * (streams + 1));
  weights[from] = carry;
  if (from == 0) {
    *element_at<float>(reading, token, to) = logistic(logit(to)) + spec.epsilon;
    weights[streams] = 2 * logistic(logit(streams + to));
  }
}

// A thread has four columns of every stream of a token.
__global__ void mix_streams_kernel(const __grid_constant__ StreamMixArguments arguments,
                                   int width) {
  take_turn();
  const auto& [weights, streams, extra, output] = arguments;
  const int token = blockIdx.x;
  const int column = 4 * (blockIdx.y * kThreads + threadIdx.x);
  if (column >= width) {
    return;
  }
  const int count = (streams.columns + extra.columns) / width;
  float4 sources[kSide + 1] = {};
#pragma unroll
  for (int source = 0; source <= kSide; ++source) {
    if (const int first = source * width + column; source < count) {
      sources[source] =
          vector_at<float4>(first < streams.columns ? element_at<float>(streams, token, first)
                                                    : element_at<float>(extra, token, column));
    }
  }
  const float* weight = element_at<float>(weights, token, 0);
  for (int target = column; target < output.columns; target += width, weight += count) {
    float4 sum = {};
#pragma unroll
    for (int source = 0; source <= kSide; ++source) {
      sum = sum + sources[source] * (source < count ? weight[source] : 0);
    }
    vector_at<float4>(element_at<float>(output, token, target)) = sum;
  }
}

}  // namespace

void weigh_streams(const Queue& queue, const StreamWeightsSpec& spec, Tensor logits, Tensor reading,
                   Tensor writing) {
  launch(queue, weigh_streams_kernel,
         {dim3(ceil_div(logits.rows * kTokenLanes, kThreads)), kThreads}, spec, logits, reading,
         writing);
}

void mix_streams(const Queue& queue, const StreamMixArguments& arguments, int width) {
  const Grid grid{.blocks = dim3(arguments.output.rows, ceil_div(width, 4 * kThreads)),
                  .threads = kThreads,
                  .shares_multiprocessor = arguments.output.rows <= 256};
  launch(queue, mix_streams_kernel, grid, arguments, width);
}

}  // namespace sapwood::cuda
