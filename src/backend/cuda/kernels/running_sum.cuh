// Prefix sums over the lanes of a warp.
#pragma once

#include "backend/cuda/kernels/primitives.cuh"

namespace sapwood::cuda {

// The sum over this lane and those that are a multiple of kStride below it.
template <int kStride = 1, class T>
__device__ inline T running_sum(T value) {
#pragma unroll
  for (int distance = kStride; distance < kWarpSize; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, distance);
    value += lane_index() >= distance ? earlier : 0;
  }
  return value;
}

}  // namespace sapwood::cuda
