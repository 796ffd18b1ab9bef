// Copies cache pages between the device and pinned host memory with a kernel.
#pragma once

#include "backend/cuda/kernels/queue.h"
#include "ops/copy_queue.h"

namespace sapwood::cuda {

void copy_pages(cudaStream_t stream, const PlaneCopy& copy);

}  // namespace sapwood::cuda
