// The kernel that runs the tasks of speculation.
#pragma once

#include "backend/cuda/kernels/queue.h"
#include "ops/speculation/tasks.h"

namespace sapwood::cuda {

void run_task(const Queue& queue, const SpeculationTask& task);

}  // namespace sapwood::cuda
