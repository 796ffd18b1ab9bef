// The stream that kernels are launched on, with the facts about its GPU that shape a launch.
#pragma once

#include <cuda_runtime_api.h>

namespace sapwood::cuda {

struct Queue {
  cudaStream_t stream = nullptr;
  int generation = 0;  // 8: Ampere and Ada, 9: Hopper, 10 and up: Blackwell
  int multiprocessors = 0;
  int max_shared_bytes = 0;  // of one block
};

// A failure after start-up means a broken device or a bug, and ends the process.
void check(cudaError_t status, const char* action);

// Lets a kernel have this much dynamic shared memory on the selected GPU. The limit never falls,
// since ranks that share the GPU launch the same kernels with different sizes.
void allow_shared_memory(const void* kernel, int bytes);

}  // namespace sapwood::cuda
