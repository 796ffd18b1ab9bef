// Where the device's memory goes. Buffers of a fixed size come first, and the cache takes what they
// leave. Nothing is allocated afterwards, so no request can run the device out of memory.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "exec/executor.h"
#include "layers/arena.h"

namespace sapwood {

struct Allocation {
  Buffer buffer;
  int64_t bytes = 0;

  Arena arena() const { return {buffer.get(), bytes}; }
};

class MemoryPlan {
 public:
  // The back end has finished loading.
  MemoryPlan(Backend& backend, const ExecutorOptions& options);

  // Throws a StartupError that says what to change if the bytes are not there, unless the back end
  // only plans.
  Allocation allocate(std::string_view purpose, int64_t bytes);

  int64_t weight_bytes() const { return weight_bytes_; }
  // The back end's workspaces, then what was allocated here.
  const std::vector<MemoryUse>& uses() const { return uses_; }
  // For the log: "weights 1.12 GiB, activations 96.00 MiB, ..."
  std::string summary() const;

 private:
  Backend& backend_;
  ExecutorOptions options_;
  int64_t weight_bytes_;
  std::vector<MemoryUse> uses_;
};

// The number of pages in each group's pool, given that all else is allocated. Throws a StartupError
// if there is no room for one.
std::vector<int> plan_cache(const CacheLayout& layout, const ExecutorOptions& options,
                            const DeviceMemory& memory, bool is_host);

// How many requests may run at once. Each needs a live recurrent state, if the model has any, and a
// quarter of those pages is left for snapshots.
int usable_slots(const CacheLayout& layout, const std::vector<int>& pages, int slots);

// How much more memory `plan_cache` would need in order not to throw.
int64_t missing_cache_bytes(const CacheLayout& layout, const ExecutorOptions& options,
                            const DeviceMemory& memory, bool is_host);

}  // namespace sapwood
