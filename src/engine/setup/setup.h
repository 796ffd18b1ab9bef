// Turns a user's options into the settings of the back end, the executor and the scheduler.
#pragma once

#include <functional>

#include "base/error.h"
#include "engine/setup/options.h"
#include "exec/executor.h"
#include "sched/options.h"

namespace sapwood {

struct Setup {
  Device device = Device::kCpu;  // never kAuto
  int64_t offload_bytes = 0;     // a plan divides them between experts and other weights
  ExecutorOptions executor;
  SchedulerOptions scheduler;
};

// Whether the GPU with this index can be used, or why not.
using GpuProbe = std::function<Status(int device_index)>;

// Both throw a StartupError for options that cannot be met.
CacheCode choose_cache_code(const EngineOptions& options);
Setup choose_setup(const EngineOptions& options, int model_context_tokens, const GpuProbe& probe);

}  // namespace sapwood
