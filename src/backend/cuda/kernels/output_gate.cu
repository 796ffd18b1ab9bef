// The gate on what attention or a recurrence returns, with its norm. Bound by memory.
//
// Work: a warp for each group of each token, four columns to a lane.
//
// Memory: in place. The second pass finds the group in L1.
#include "backend/cuda/kernels/columns.cuh"
#include "backend/cuda/kernels/gate.cuh"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/output_gate.h"

namespace sapwood::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;

__global__ void __launch_bounds__(kThreads)
    gate_output_kernel(OutputGateSpec spec, Tensor values, Tensor gates) {
  take_turn();
  const int token = blockIdx.x;
  const int first = (blockIdx.y * kWarps + warp_index()) * spec.group_size;
  const int end = min(first + spec.group_size, values.columns);
  const auto gated = [&](int column) {
    const float4 gate = load_four(gates, token, column);
    const float4 open = {logistic(gate.x), logistic(gate.y), logistic(gate.z), logistic(gate.w)};
    return load_four(values, token, column) *
           (spec.kind == OutputGateSpec::Kind::kSigmoid ? open : open * gate);
  };
  float squares = 0;
  for (int column = first + 4 * lane_index(); spec.norm && column < end; column += 4 * kWarpSize) {
    const float4 after = gated(column);
    const float4 before = load_four(values, token, column);
    squares += sum_of_squares(spec.kind == OutputGateSpec::Kind::kSiluFirst ? after : before);
  }
  const float factor = rsqrtf(warp_reduce(squares, Sum{}) / spec.group_size + spec.norm.epsilon);
  for (int column = first + 4 * lane_index(); column < end; column += 4 * kWarpSize) {
    float4 result = gated(column);
    if (spec.norm) {
      result = result * factor * vector_at<float4>(spec.norm.scale + column);
    }
    vector_at<uint2>(element_at(values, token, column)) = pack_four(result);
  }
}

}  // namespace

void gate_output(const Queue& queue, const OutputGateSpec& spec, Tensor values, Tensor gates) {
  const int groups = values.columns / spec.group_size;
  const Grid grid{.blocks = dim3(values.rows, ceil_div(groups, kWarps)),
                  .threads = kThreads,
                  .shares_multiprocessor = values.rows <= 256};
  launch(queue, gate_output_kernel, grid, spec, values, gates);
}

}  // namespace sapwood::cuda
