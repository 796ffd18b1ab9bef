// What an executor would take of its device's memory.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "format/cache_layout.h"
#include "layers/outline.h"
#include "ops/backend.h"
#include "step/plan.h"

namespace sapwood {

// What a rank sends to others in a step, if every attention group runs one like it.
struct StepTraffic {
  int rows = 0;
  int tokens = 0;
  int64_t sent_bytes = 0;
  int meetings = 0;
};

struct Footprint {
  std::string device;
  DeviceMemory memory;          // with all of this allocated
  int64_t weight_bytes = 0;     // on the device
  std::vector<MemoryUse> uses;  // all that is neither weights nor cache
  CacheLayout layout;
  StepLimits limits;          // has no pages if bytes are missing
  int64_t cache_tokens = 0;   // as Executor::cache_tokens
  int64_t missing_bytes = 0;  // for even the smallest cache
  Outline outline{};
  std::vector<StepTraffic> traffic{};  // of some typical steps; none for a single rank
};

}  // namespace sapwood
