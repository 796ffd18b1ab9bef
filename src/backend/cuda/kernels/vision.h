// The kernel that runs the tasks of images.
#pragma once

#include "backend/cuda/kernels/queue.h"
#include "ops/vision.h"

namespace sapwood::cuda {

void run_task(const Queue& queue, const VisionTask& task);

}  // namespace sapwood::cuda
