// GPUs that can be planned for by name, on a machine that has none of them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "backend/cuda/kernels/queue.h"

namespace sapwood::cuda {

struct GpuModel {
  std::string name;
  Queue queue;  // with no stream
  int64_t total_bytes = 0;
  int64_t free_bytes = 0;  // to a process that has just started on an idle GPU
};

// Ignores case. Throws a StartupError that lists the known names.
GpuModel find_gpu_model(std::string_view name);

}  // namespace sapwood::cuda
