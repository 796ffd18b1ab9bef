// The stored form of a page: its bytes, then a seal. The seal comes last so that the page starts at
// offset 0, where a direct read can put it straight into aligned memory.
#pragma once

#include <functional>
#include <optional>

#include "tiers/store/descriptor.h"
#include "tiers/store/store.h"

namespace sapwood::store {

inline constexpr uint32_t kFormatVersion = 1;

// Stored as it lies in memory, which is little-endian.
struct Seal {
  std::array<char, 8> magic;
  uint32_t version;
  uint32_t seal_bytes;
  StoreKey key;
  uint64_t page_bytes;
  uint64_t checksum;  // XXH3-64 of everything before it, the page included

  bool operator==(const Seal&) const = default;
};

// A page that was read is sound exactly if the seal that came with it equals this one.
Seal seal_of(const StorePage& page);

// Has the page moved in or out a block at a time, and hashes each block while it is still in the
// core's cache. Nothing if a move fails.
std::optional<Seal> seal_in_passing(const StorePage& page, const std::function<bool(Ranges)>& move);

// 64 lowercase hexadecimal digits.
std::string name_of(const StoreKey& key);

// "sapwood-v1". Back ends keep their pages under this name, apart from other programs' data and
// from other versions of the format, which would otherwise remove each other's pages as damaged.
std::string format_name();

}  // namespace sapwood::store
