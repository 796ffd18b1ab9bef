// What each side of a disaggregated pair needs from the tiers around it.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "step/room.h"
#include "step/transfer.h"
#include "tiers/fingerprint.h"
#include "tiers/host_pool.h"
#include "tiers/peer/channel.h"

namespace sapwood::peer {

// The same for all replicas of a server.
struct Terms {
  std::string secret;
  Seconds patience;  // with a peer that is alive, and has not come to a request yet
  std::shared_ptr<const Fingerprint> fingerprint;
  std::string nixl_library;  // empty: pages pass through the connections
};

// To one replica.
struct Link {
  const HostPool& host;
  std::function<void(TransferResult)> on_done;  // any thread may call it
};

}  // namespace sapwood::peer
