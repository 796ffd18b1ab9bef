// The tasks of speculation, a thread block for each of their blocks. All are bound by latency.
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/primitives.cuh"
#include "backend/cuda/kernels/speculation.h"

namespace sapwood::cuda {
namespace {

struct ThreadBlock {
  __device__ void each(int count, const auto& body) const {
    for (int index = threadIdx.x; index < count; index += blockDim.x) {
      body(index);
    }
    __syncthreads();
  }

  __device__ uint64_t largest(int count, const auto& rank) const {
    unsigned long long best = 0;
    each(count, [&](int index) { best = max(best, static_cast<unsigned long long>(rank(index))); });
    return block_reduce(best, Max{});
  }
};

// Never releases early, and fences at its end, because later kernels take what it writes for a
// plan.
template <class Task>
__global__ void __launch_bounds__(1024) task_kernel(const __grid_constant__ Task task) {
  await_inputs();
  task(ThreadBlock(), blockIdx.x);
  __threadfence();
}

}  // namespace

void run_task(const Queue& queue, const SpeculationTask& any) {
  std::visit(
      [&]<class Task>(const Task& task) {
        const int threads = task.blocks() <= queue.multiprocessors ? 1024 : 256;
        launch(queue, task_kernel<Task>, {dim3(task.blocks()), threads}, task);
      },
      any);
}

}  // namespace sapwood::cuda
