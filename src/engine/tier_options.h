// What a user may choose about the host and storage tiers of the cache.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/json.h"
#include "format/pool_shape.h"
#include "sched/options.h"

namespace sapwood {

enum class TierCopies : uint8_t { kAuto, kDirect, kKernel };

struct StorageOptions {
  // The settings, without what must not be shown.
  Json public_settings() const;

  std::string backend;  // empty: there is no storage tier
  Json settings = Json::object();
  PrefetchPolicy prefetch = PrefetchPolicy::kTimeout;
};

struct TierOptions {
  bool enabled = false;
  std::optional<double> ratio;  // of the host's pages to the device's
  double size_gb = 0;           // if not 0, replaces the ratio
  WritePolicy write_policy = WritePolicy::kWriteThrough;
  TierCopies copies = TierCopies::kAuto;
  PageOrder order = PageOrder::kPageFirst;
  StorageOptions storage;
};

}  // namespace sapwood
