// The tasks of images. A block takes a row, and its threads the columns. All are bound by memory.
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/primitives.cuh"
#include "backend/cuda/kernels/vision.h"

namespace sapwood::cuda {
namespace {

constexpr int kMostThreads = 256;

// How a task reaches its tensors on the GPU.
struct Access {
  __device__ float load(const Tensor& tensor, int row, int column) const {
    return tensor.dtype == DType::kBF16 ? __bfloat162float(row_of<Bf16>(tensor, row)[column])
                                        : row_of<float>(tensor, row)[column];
  }

  __device__ void store(const Tensor& tensor, int row, int column, float value) const {
    if (tensor.dtype == DType::kBF16) {
      row_of<Bf16>(tensor, row)[column] = __float2bfloat16(value);
    } else {
      row_of<float>(tensor, row)[column] = value;
    }
  }

  __device__ void turn(float angle, float& cosine, float& sine) const {
    sincosf(angle, &sine, &cosine);
  }
};

template <class Task>
__global__ void vision_kernel(const __grid_constant__ Task task) {
  take_turn();
  for (int column = threadIdx.x; column < task.columns(); column += blockDim.x) {
    task(Access(), blockIdx.x, column);
  }
}

}  // namespace

void run_task(const Queue& queue, const VisionTask& any) {
  std::visit(
      [&]<class Task>(const Task& task) {
        const int threads = std::min(round_up(task.columns(), kWarpSize), kMostThreads);
        launch(queue, vision_kernel<Task>, {dim3(task.rows()), threads}, task);
      },
      any);
}

}  // namespace sapwood::cuda
