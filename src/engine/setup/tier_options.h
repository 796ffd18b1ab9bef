// What a user may choose about the host and storage tiers of the cache.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "base/json.h"
#include "format/pool_shape.h"
#include "sched/options.h"
#include "step/room.h"

namespace sapwood {

class TierCommons;

enum class TierCopies : uint8_t { kAuto, kDirect, kKernel };

struct StorageOptions {
  // The settings, without what must not be shown.
  Json public_settings() const;

  std::string backend;  // empty: there is no storage tier
  Json settings = Json::object();
  PrefetchPolicy prefetch = PrefetchPolicy::kTimeout;
};

// Pages pass between the two servers of a pair through their host tiers.
struct PeerOptions {
  enum class Transport : uint8_t { kTcp, kNixl };

  Handoff role = Handoff::kNone;
  Transport transport = Transport::kTcp;
  std::string nixl_library = "libnixl_capi.so";
  int port = Room::kUsualPort;
  double timeout_seconds = 300;
  bool offloads = false;  // the decode server must have a store
  std::string host;       // these two are the HTTP server's
  std::string secret;
};

struct TierOptions {
  bool enabled = false;
  std::optional<double> ratio;  // of the host's pages to the device's
  double size_gb = 0;           // if not 0, replaces the ratio
  WritePolicy write_policy = WritePolicy::kWriteThrough;
  TierCopies copies = TierCopies::kAuto;
  PageOrder order = PageOrder::kPageFirst;
  StorageOptions storage;
  PeerOptions peer;
  std::shared_ptr<TierCommons> commons{};  // Engine::start sets it
};

}  // namespace sapwood
