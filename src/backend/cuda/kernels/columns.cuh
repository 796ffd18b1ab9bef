// Reaching the columns of a tensor's rows, for the kernels that make one pass over them.
#pragma once

#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/primitives.cuh"

namespace sapwood::cuda {

template <class T = Bf16>
__device__ inline T* element_at(const Tensor& tensor, int64_t row, int column) {
  return row_of<T>(tensor, row) + column;
}

// Of bfloat16.
__device__ inline float4 load_four(const Tensor& tensor, int row, int column) {
  return unpack_four(vector_at<uint2>(element_at(tensor, row, column)));
}

// As bfloat16 or float32. Only the second can accumulate.
__device__ inline void store_four(const Tensor& tensor, int64_t row, int column, float4 values,
                                  bool accumulate = false) {
  if (tensor.dtype == DType::kBF16) {
    vector_at<uint2>(element_at(tensor, row, column)) = pack_four(values);
  } else {
    float4& target = vector_at<float4>(element_at<float>(tensor, row, column));
    target = accumulate ? target + values : values;
  }
}

// Row blockIdx.x is split over blockIdx.y, four columns to a thread.
template <int kThreads>
struct SplitRows {
  static Grid grid(const Tensor& tensor) {
    return {dim3(tensor.rows, ceil_div(tensor.columns, 4 * kThreads)), kThreads};
  }
  __device__ static int own_column() { return 4 * (blockIdx.y * kThreads + threadIdx.x); }
};

}  // namespace sapwood::cuda
