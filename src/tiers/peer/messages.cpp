#include "tiers/peer/messages.h"

#include <algorithm>

namespace sapwood::peer {
namespace {

constexpr int kMostClaimedPages = 1 << 22;
// Memory is taken as the pages' names arrive, not on the word of their count.
constexpr size_t kPagesAtOnce = 4096;

constexpr uint32_t kMostMetadataBytes = 1 << 20;
constexpr uint32_t kMostExtents = 1 << 16;

struct LocationHead {
  uint32_t metadata_bytes = 0;
  uint32_t extents = 0;
};

struct SentExtent {
  uint64_t address = 0;
  uint64_t bytes = 0;
};

Arrival receive_promise(const Channel& channel) {
  uint8_t follows = 0;
  return !channel.receive(bytes_of(follows)) ? Arrival::kBroken
         : follows == 0                      ? Arrival::kMissed
                                             : Arrival::kSound;
}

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

bool withhold_page(const Channel& channel) {
  uint8_t follows = 0;
  return channel.send(bytes_of(follows));
}

bool send_page(const Channel& channel, const StorePage& page) {
  uint8_t follows = 1;
  const std::span<std::byte> promise = bytes_of(follows);
  if (!channel.send_part({&promise, 1})) {
    return false;
  }
  std::optional<store::Seal> seal =
      store::seal_in_passing(page, [&](store::Ranges block) { return channel.send_part(block); });
  return seal && channel.send(bytes_of(*seal));
}

Arrival receive_page(const Channel& channel, const StorePage& page) {
  if (const Arrival promised = receive_promise(channel); promised != Arrival::kSound) {
    return promised;
  }
  const std::optional<store::Seal> seal =
      store::seal_in_passing(page, [&](store::Ranges block) { return channel.receive(block); });
  store::Seal given{};
  if (!seal || !channel.receive(bytes_of(given))) {
    return Arrival::kBroken;
  }
  return given == *seal ? Arrival::kSound : Arrival::kMissed;
}

bool send_location(const Channel& channel, const StorePage& page, std::string metadata) {
  std::vector<SentExtent> extents(page.ranges.size());
  std::ranges::transform(page.ranges, extents.begin(), [](std::span<std::byte> range) {
    return SentExtent{reinterpret_cast<uintptr_t>(range.data()), range.size()};
  });
  uint8_t follows = 1;
  LocationHead head{static_cast<uint32_t>(metadata.size()), static_cast<uint32_t>(extents.size())};
  store::Seal seal = store::seal_of(page);
  const std::span<std::byte> parts[] = {bytes_of(follows), bytes_of(head),
                                        std::as_writable_bytes(std::span(metadata)),
                                        std::as_writable_bytes(std::span(extents)), bytes_of(seal)};
  return channel.send(parts);
}

Arrival receive_location(const Channel& channel, int64_t page_bytes, Location& location) {
  if (const Arrival promised = receive_promise(channel); promised != Arrival::kSound) {
    return promised;
  }
  LocationHead head;
  if (!channel.receive(bytes_of(head)) || head.metadata_bytes > kMostMetadataBytes ||
      head.extents > kMostExtents) {
    return Arrival::kBroken;
  }
  location = {.metadata = std::string(head.metadata_bytes, '\0')};
  std::vector<SentExtent> extents(head.extents);
  const std::span<std::byte> parts[] = {std::as_writable_bytes(std::span(location.metadata)),
                                        std::as_writable_bytes(std::span(extents)),
                                        bytes_of(location.seal)};
  if (!channel.receive(parts)) {
    return Arrival::kBroken;
  }
  auto missing_bytes = static_cast<uint64_t>(page_bytes);
  for (const auto& [address, bytes] : extents) {
    if (bytes == 0 || bytes > missing_bytes || address + bytes < address) {
      return Arrival::kBroken;
    }
    missing_bytes -= bytes;
    location.extents.push_back({address, bytes});
  }
  return missing_bytes == 0 ? Arrival::kSound : Arrival::kBroken;
}

}  // namespace sapwood::peer
