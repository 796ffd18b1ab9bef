#include "tiers/store/page_format.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <bit>

namespace sapwood::store {

static_assert(sizeof(Seal) == 64 && std::endian::native == std::endian::little);

namespace {

constexpr size_t kBlockBytes = 256 << 10;

class Sealer {
 public:
  Sealer() { XXH3_64bits_reset(&state_); }

  void add(Ranges ranges) {
    for (const std::span<std::byte> range : ranges) {
      XXH3_64bits_update(&state_, range.data(), range.size());
    }
  }

  Seal finish(const StorePage& page) {
    Seal seal{.magic = {'S', 'A', 'P', 'W', 'P', 'A', 'G', 'E'},
              .version = kFormatVersion,
              .seal_bytes = sizeof(Seal),
              .key = page.key,
              .page_bytes = static_cast<uint64_t>(page.bytes())};
    XXH3_64bits_update(&state_, &seal, offsetof(Seal, checksum));
    seal.checksum = XXH3_64bits_digest(&state_);
    return seal;
  }

 private:
  XXH3_state_t state_{};
};

}  // namespace

Seal seal_of(const StorePage& page) {
  Sealer sealer;
  sealer.add(page.ranges);
  return sealer.finish(page);
}

std::optional<Seal> seal_in_passing(const StorePage& page,
                                    const std::function<bool(Ranges)>& move) {
  Sealer sealer;
  std::vector<std::span<std::byte>> block;
  size_t room = kBlockBytes;
  int64_t missing_bytes = page.bytes();
  for (std::span<std::byte> rest : page.ranges) {
    while (!rest.empty()) {
      const size_t bytes = std::min(rest.size(), room);
      block.push_back(rest.first(bytes));
      rest = rest.subspan(bytes);
      room -= bytes;
      missing_bytes -= static_cast<int64_t>(bytes);
      if (room == 0 || missing_bytes == 0) {
        if (!move(block)) {
          return std::nullopt;
        }
        sealer.add(std::exchange(block, {}));
        room = kBlockBytes;
      }
    }
  }
  return sealer.finish(page);
}

std::string name_of(const StoreKey& key) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string name;
  name.reserve(2 * key.size());
  for (const uint8_t byte : key) {
    name += kDigits[byte >> 4];
    name += kDigits[byte & 15];
  }
  return name;
}

std::string format_name() {
  return sapwood::format("sapwood-v{}", kFormatVersion);
}

}  // namespace sapwood::store
