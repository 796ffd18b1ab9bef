// A launch takes several tensors. Its threads stride over their vectors, which are the widest that
// all addresses allow. Memory or the link between GPUs bounds both kernels. Neither releases its
// successor, since events follow them, and neither waits for another rank.
#include <algorithm>

#include "backend/cuda/kernels/collective.h"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/primitives.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerMultiprocessor = 8;
constexpr size_t kMaxTensors = 8;  // of a launch

// A tensor without its type.
struct Rows {
  std::byte* data = nullptr;
  int64_t stride_bytes = 0;
  int64_t row_bytes = 0;
  int count = 0;

  static Rows of(const Tensor& tensor) {
    const int64_t element = element_bytes(tensor.dtype);
    return {tensor.row(0), tensor.stride * element, tensor.columns * element, tensor.rows};
  }

  // A multiple of each size of vector that fits.
  uint64_t alignment() const { return reinterpret_cast<uint64_t>(data) | stride_bytes | row_bytes; }

  template <class Vector>
  __device__ Vector& at(int64_t row, int64_t vector) const {
    return reinterpret_cast<Vector*>(data + row * stride_bytes)[vector];
  }
};

struct Copies {
  Rows sources[kMaxTensors];
  Rows targets[kMaxTensors];
  const int32_t* filled[kMaxTensors] = {};
};

struct Terms {
  Rows all[kMaxTensors];
  int count = 0;
};

template <class Vector, class Visit>
__device__ void for_each_vector(int rows, int64_t row_bytes, Visit visit) {
  const int64_t row_vectors = row_bytes / sizeof(Vector);
  for (int64_t index = blockIdx.x * kThreads + threadIdx.x; index < rows * row_vectors;
       index += gridDim.x * kThreads) {
    visit(index / row_vectors, index % row_vectors);
  }
}

template <class Vector>
__global__ void copy_kernel(const __grid_constant__ Copies copies) {
  await_inputs();
  const Rows source = copies.sources[blockIdx.y];
  const Rows target = copies.targets[blockIdx.y];
  const int32_t* filled = copies.filled[blockIdx.y];
  const int rows = filled == nullptr ? source.count : min(max(*filled, 1), source.count);
  for_each_vector<Vector>(rows, source.row_bytes, [&](int64_t row, int64_t vector) {
    target.at<Vector>(row, vector) = source.at<Vector>(row, vector);
  });
}

template <class Vector>
__global__ void sum_kernel(const __grid_constant__ Terms terms, Rows output, bool accumulate) {
  await_inputs();
  for_each_vector<Vector>(output.count, output.row_bytes, [&](int64_t row, int64_t vector) {
    Vector sum = accumulate ? output.at<Vector>(row, vector) : Vector{};
    for (int term = 0; term < terms.count; ++term) {
      sum = sum + terms.all[term].at<Vector>(row, vector);
    }
    output.at<Vector>(row, vector) = sum;
  });
}

Grid grid_for(const Queue& queue, int64_t bytes, size_t tensors) {
  const int64_t blocks = std::min<int64_t>(ceil_div(bytes, int64_t{kThreads * sizeof(uint4)}),
                                           kBlocksPerMultiprocessor * queue.multiprocessors);
  return {dim3(static_cast<unsigned>(blocks), static_cast<unsigned>(tensors)), kThreads};
}

}  // namespace

void copy_tensors(const Queue& queue, std::span<const TensorCopy> copies) {
  for (size_t first = 0; first < copies.size(); first += kMaxTensors) {
    const size_t count = std::min(copies.size() - first, kMaxTensors);
    Copies batch;
    uint64_t alignment = 0;
    int64_t most_bytes = 0;
    for (size_t index = 0; index < count; ++index) {
      const auto& [source, target, filled] = copies[first + index];
      batch.sources[index] = Rows::of(source);
      batch.targets[index] = Rows::of(target);
      batch.filled[index] = filled;
      alignment |= batch.sources[index].alignment() | batch.targets[index].alignment();
      most_bytes = std::max(most_bytes, source.bytes());
    }
    const auto kernel = alignment % sizeof(uint4) == 0      ? copy_kernel<uint4>
                        : alignment % sizeof(uint32_t) == 0 ? copy_kernel<uint32_t>
                                                            : copy_kernel<uint8_t>;
    if (most_bytes > 0) {
      launch(queue, kernel, grid_for(queue, most_bytes, count), batch);
    }
  }
}

void sum_tensors(const Queue& queue, std::span<const Tensor> terms, Tensor output,
                 bool accumulate) {
  for (size_t first = 0; first < terms.size() && output.bytes() > 0; first += kMaxTensors) {
    Terms batch;
    uint64_t alignment = Rows::of(output).alignment();
    for (const Tensor& term : terms.subspan(first, std::min(terms.size() - first, kMaxTensors))) {
      batch.all[batch.count++] = Rows::of(term);
      alignment |= Rows::of(term).alignment();
    }
    launch(queue, alignment % sizeof(float4) == 0 ? sum_kernel<float4> : sum_kernel<float>,
           grid_for(queue, output.bytes(), 1), batch, Rows::of(output), accumulate || first > 0);
  }
}

}  // namespace sapwood::cuda
