// Reads what a peer sends once the two have greeted each other.
#pragma once

#include <optional>
#include <vector>

#include "tiers/peer/channel.h"
#include "tiers/store/store.h"

namespace sapwood::peer {

struct Order {
  Claim claim;
  std::vector<Wanted> wanted;
};

// Nothing if the connection breaks, or the claim is not one that a decode server makes.
std::optional<Order> receive_order(const Channel& channel);

enum class Arrival : uint8_t {
  kSound,
  kMissed,  // withheld or damaged, so its ranges hold any bits; the next page may still come
  kBroken,
};

// A byte says whether the page follows, with its seal.
Arrival receive_page(const Channel& channel, const StorePage& page);

}  // namespace sapwood::peer
