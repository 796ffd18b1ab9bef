// What peers send once they have greeted each other.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tiers/peer/channel.h"
#include "tiers/store/nixl_agent.h"
#include "tiers/store/page_format.h"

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

// In either version, a byte says whether a page will come.
bool withhold_page(const Channel& channel);

// In version 1, the page follows, with its seal.
bool send_page(const Channel& channel, const StorePage& page);
Arrival receive_page(const Channel& channel, const StorePage& page);

// In version 2, this follows.
struct Location {
  std::string metadata;  // of the pool, with a connection's first location only
  std::vector<nixl::Extent> extents;
  store::Seal seal{};
};

bool send_location(const Channel& channel, const StorePage& page, std::string metadata);
// A sound location has exactly `page_bytes`, in extents that are not empty.
Arrival receive_location(const Channel& channel, int64_t page_bytes, Location& location);

}  // namespace sapwood::peer
