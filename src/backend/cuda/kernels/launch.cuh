// Launching kernels so that each may start before the one ahead of it has ended.
//
// Every kernel calls `await_inputs` before it touches what an earlier kernel of its step may write
// or read. Before that it may read only weights, the step's plan and cache rows of earlier steps:
// the kernels that bring a plan never call `release_successor`, so nothing overtakes them.
// A kernel may also read early what its predecessor has awaited before releasing it.
#pragma once

#include <cuda_runtime.h>

#include <type_traits>

#include "backend/cuda/kernels/queue.h"

namespace sapwood::cuda {

__device__ inline void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void release_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// For a kernel that has nothing to do ahead of its inputs.
__device__ inline void take_turn() {
  await_inputs();
  release_successor();
}

struct Grid {
  dim3 blocks;
  int threads = 0;
  int shared_bytes = 0;
  // Kernels share a multiprocessor only if they agree on how it divides L1 and shared memory. Those
  // of a small decoding step all ask for the most shared memory; the others leave it to the driver.
  bool shares_multiprocessor = true;
  unsigned cluster_blocks = 1;
};

template <class... Parameters>
void launch(const Queue& queue, void (*kernel)(Parameters...), const Grid& grid,
            const std::type_identity_t<Parameters>&... parameters) {
  if (grid.shared_bytes > 32 * 1024) {
    allow_shared_memory(reinterpret_cast<const void*>(kernel), grid.shared_bytes);
  }
  cudaLaunchAttribute attributes[3];
  unsigned count = 0;
  const auto attribute = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    attributes[count].id = id;
    return attributes[count++].val;
  };
  if (queue.generation >= 9) {
    attribute(cudaLaunchAttributeProgrammaticStreamSerialization)
        .programmaticStreamSerializationAllowed = 1;
    if (grid.shares_multiprocessor) {
      attribute(cudaLaunchAttributePreferredSharedMemoryCarveout).sharedMemCarveout =
          cudaSharedmemCarveoutMaxShared;
    }
  }
  if (grid.cluster_blocks > 1) {
    attribute(cudaLaunchAttributeClusterDimension).clusterDim = {grid.cluster_blocks, 1, 1};
  }
  const cudaLaunchConfig_t config{
      .gridDim = grid.blocks,
      .blockDim = dim3(grid.threads),
      .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
      .stream = queue.stream,
      .attrs = attributes,
      .numAttrs = count,
  };
  check(cudaLaunchKernelEx(&config, kernel, parameters...), "launching a kernel");
}

}  // namespace sapwood::cuda
