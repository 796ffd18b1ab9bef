#include "tiers/store/page_format.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <bit>

namespace sapwood::store {

static_assert(sizeof(Seal) == 64 && std::endian::native == std::endian::little);

Seal seal_of(const StorePage& page) {
  Seal seal{.magic = {'S', 'A', 'P', 'W', 'P', 'A', 'G', 'E'},
            .version = kFormatVersion,
            .seal_bytes = sizeof(Seal),
            .key = page.key,
            .page_bytes = static_cast<uint64_t>(page.bytes())};
  XXH3_state_t state;
  XXH3_64bits_reset(&state);
  for (const std::span<std::byte> range : page.ranges) {
    XXH3_64bits_update(&state, range.data(), range.size());
  }
  XXH3_64bits_update(&state, &seal, offsetof(Seal, checksum));
  seal.checksum = XXH3_64bits_digest(&state);
  return seal;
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
