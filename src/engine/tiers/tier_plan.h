// Turns a user's options for the tiers into sizes and policies, or refuses them.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/error.h"
#include "engine/setup/options.h"
#include "exec/executor.h"
#include "format/cache_layout.h"
#include "format/pool_shape.h"

namespace sapwood {

// Throws a StartupError if the tiers cannot be as the options ask, beside a device that is planned
// so, on a host with `spare_bytes` left. Nothing has to be allocated for that.
// The layout is that of the undivided model.
void check_tiers(const EngineOptions& options, const CacheLayout& layout,
                 std::span<const int> device_pages, int64_t spare_bytes);

// What one scheduler's host pool may take where the device is the host, given what a rank sees.
int64_t spare_beside_ranks(const DeviceMemory& memory, const ExecutorOptions& ranks);

// Throws a StartupError.
std::vector<PoolShape> plan_host_pool(const TierOptions& options, const CacheLayout& layout,
                                      std::span<const int> device_pages, int64_t spare_bytes);

// The settings of the storage tier are the scheduler's, its own and the store's.
struct StoragePlan {
  StoragePolicy policy;
  Json store_settings;
  double call_seconds = 90;  // after which a call to the store is given up
};

Result<StoragePlan> plan_storage(const StorageOptions& options);

}  // namespace sapwood
