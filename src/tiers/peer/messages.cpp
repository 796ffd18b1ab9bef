#include "tiers/peer/messages.h"

#include <algorithm>

#include "tiers/store/page_format.h"

namespace sapwood::peer {
namespace {

constexpr int kMostClaimedPages = 1 << 22;
// Memory is taken as the pages' names arrive, not on the word of their count.
constexpr size_t kPagesAtOnce = 4096;

}  // namespace

std::optional<Order> receive_order(const Channel& channel) {
  Order order;
  auto& [claim, wanted] = order;
  if (!channel.receive(bytes_of(claim)) || claim.page_count < 0 ||
      claim.page_count > kMostClaimedPages) {
    return std::nullopt;
  }
  for (size_t done = 0; done < claim.page_count; done = wanted.size()) {
    wanted.resize(std::min<size_t>(done + kPagesAtOnce, claim.page_count));
    if (!channel.receive(std::as_writable_bytes(std::span(wanted).subspan(done)))) {
      return std::nullopt;
    }
  }
  return order;
}

Arrival receive_page(const Channel& channel, const StorePage& page) {
  uint8_t follows = 0;
  if (!channel.receive(bytes_of(follows))) {
    return Arrival::kBroken;
  }
  if (follows == 0) {
    return Arrival::kMissed;
  }
  store::Seal seal{};
  if (!channel.receive(page.ranges) || !channel.receive(bytes_of(seal))) {
    return Arrival::kBroken;
  }
  return seal == store::seal_of(page) ? Arrival::kSound : Arrival::kMissed;
}

}  // namespace sapwood::peer
