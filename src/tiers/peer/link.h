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

struct Link {
  const HostPool& host;
  std::string secret;
  Seconds patience;  // with a peer that is alive, and has not come to a request yet

  // Any thread may call these.
  std::function<std::shared_ptr<const Fingerprint>()> fingerprint;
  std::function<void(TransferResult)> on_done;
};

}  // namespace sapwood::peer
