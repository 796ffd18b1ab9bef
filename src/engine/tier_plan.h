// Turns a user's options for the tiers into sizes and policies, or refuses them.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/error.h"
#include "engine/options.h"
#include "exec/footprint.h"
#include "format/cache_layout.h"
#include "format/pool_shape.h"

namespace sapwood {

// Throws a StartupError if the tiers cannot be as the options ask, beside a device that is planned
// so, on a host with `spare_bytes` left. Nothing has to be allocated for that.
void check_tiers(const EngineOptions& options, const Footprint& footprint, int64_t spare_bytes);

// Throws a StartupError.
std::vector<PoolShape> plan_host_pool(const TierOptions& options, const CacheLayout& layout,
                                      std::span<const int> device_pages, int64_t spare_bytes);

// The settings of the storage tier are partly the scheduler's, and partly the store's.
struct StoragePlan {
  StoragePolicy policy;
  Json store_settings;
};

Result<StoragePlan> plan_storage(const StorageOptions& options);

}  // namespace sapwood
