#include "engine/tiers/tier_plan.h"

#include <algorithm>

#include "tiers/host_pool.h"
#include "tiers/store/store.h"

namespace sapwood {
namespace {

constexpr double kUsualRatio = 2;
// Pinned memory cannot be swapped out, so the usual ratio leaves some for everything else.
constexpr double kUsualShareOfSpare = 0.75;
constexpr double kPairedShareOfSpare = 0.25;  // both servers may be on one machine
constexpr double kMaxSetting = 1e9;

template <class Number>
Status take_setting(Json& settings, std::string_view name, Number& target) {
  if (const Json& value = settings[name]; !value.is_null()) {
    if (!value.is_number() || value.as_number() < 0 || value.as_number() > kMaxSetting) {
      return invalid("the storage setting {} must be a number from 0 to {}", name, kMaxSetting);
    }
    target = static_cast<Number>(value.as_number());
  }
  settings.erase(name);
  return Ok{};
}

}  // namespace

Json StorageOptions::public_settings() const {
  Json shown = settings;
  if (shown.find("password") != nullptr) {
    shown.set("password", "(hidden)");
  }
  return shown;
}

void check_tiers(const EngineOptions& options, const CacheLayout& layout,
                 std::span<const int> device_pages, int64_t spare_bytes) {
  const TierOptions& tiers = options.tiers;
  const bool has_storage = !tiers.storage.backend.empty();
  if (tiers.peer.offloads && (tiers.peer.role != Handoff::kDecode || !has_storage ||
                              tiers.write_policy != WritePolicy::kWriteThrough)) {
    throw StartupError(
        "--disaggregation-decode-enable-offload-kvcache needs --disaggregation-mode decode, a "
        "--hicache-storage-backend and the write policy write_through");
  }
  if (tiers.peer.transport == PeerOptions::Transport::kNixl && tiers.peer.nixl_library.empty()) {
    throw StartupError("--disaggregation-nixl-library is empty");
  }
  if (!tiers.enabled) {
    if (has_storage) {
      throw StartupError("--hicache-storage-backend needs --enable-hierarchical-cache");
    }
    return;
  }
  const char* flag =
      tiers.peer.role == Handoff::kNone ? "--enable-hierarchical-cache" : "--disaggregation-mode";
  if (options.disable_prefix_cache) {
    throw StartupError("{} cannot go with --disable-radix-cache", flag);
  }
  if (layout.groups.empty()) {
    throw StartupError("{} has nothing to keep: this model has no cache", flag);
  }
  if (has_storage) {
    if (const Result<StoragePlan> plan = plan_storage(tiers.storage); !plan) {
      throw StartupError("{}", plan.error().message);
    }
  }
  if (options.mesh.hosts.index == 0) {  // which has all host pools
    plan_host_pool(tiers, layout, device_pages, spare_bytes);
  }
}

// The ranks' pools have not been touched yet, so the system counts them as free.
int64_t spare_beside_ranks(const DeviceMemory& memory, const ExecutorOptions& ranks) {
  const int others = ranks.mesh.devices() / ranks.machines - 1;
  return (memory.free_bytes - others * memory.allocated_bytes) / ranks.mesh.schedulers();
}

std::vector<PoolShape> plan_host_pool(const TierOptions& options, const CacheLayout& layout,
                                      std::span<const int> device_pages, int64_t spare_bytes) {
  const bool has_size = options.size_gb > 0;
  const char* flag = has_size ? "--hicache-size" : "--hicache-ratio";
  int64_t bytes =
      has_size ? static_cast<int64_t>(options.size_gb * 1e9)
               : host_bytes_for_ratio(layout, device_pages, options.ratio.value_or(kUsualRatio));
  spare_bytes = std::max<int64_t>(spare_bytes, 0);
  if (!has_size && !options.ratio) {
    const double share =
        options.peer.role == Handoff::kNone ? kUsualShareOfSpare : kPairedShareOfSpare;
    bytes = std::min(bytes, static_cast<int64_t>(share * spare_bytes));
  }
  if (bytes > spare_bytes) {
    throw StartupError("{} asks for {} of host memory, but only {} is free", flag,
                       format_bytes(bytes), format_bytes(spare_bytes));
  }
  std::vector<PoolShape> shapes = shape_host_pool(layout, device_pages, bytes, options.order);
  if (shapes.empty()) {
    const double least_ratio = 1.0 / std::ranges::min(device_pages);
    throw StartupError("{} gives the host cache {}, but a page of each kind needs {}", flag,
                       format_bytes(bytes),
                       format_bytes(host_bytes_for_ratio(layout, device_pages, least_ratio)));
  }
  return shapes;
}

Result<StoragePlan> plan_storage(const StorageOptions& options) {
  if (const std::vector<std::string> known = store_backends();
      std::ranges::count(known, options.backend) == 0) {
    return invalid("the storage back end '{}' is not supported; choose one of {}", options.backend,
                   join(known, ", "));
  }
  StoragePlan plan{{.prefetch = options.prefetch}, options.settings};
  StoragePolicy& policy = plan.policy;
  Json& settings = plan.store_settings;
  for (const Status& taken :
       {take_setting(settings, "call_timeout", plan.call_seconds),
        take_setting(settings, "prefetch_threshold", policy.threshold_tokens),
        take_setting(settings, "prefetch_timeout_base", policy.timeout_seconds),
        take_setting(settings, "prefetch_timeout_per_ki_token",
                     policy.timeout_seconds_per_ki_token)}) {
    if (!taken) {
      return taken.error();
    }
  }
  if (plan.call_seconds == 0) {
    return invalid("the storage setting call_timeout must be above 0");
  }
  return plan;
}

}  // namespace sapwood
