// Which addresses a client may have the server connect to.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace sapwood::media {

// IPv6. An IPv4 address has its mapped form, ::ffff:a.b.c.d.
using Address = std::array<uint8_t, 16>;

std::optional<Address> parse_address(std::string_view text);

struct Network {
  // "10.0.0.0/8", "fd00::/8", or a single address.
  static std::optional<Network> parse(std::string_view text);

  bool contains(const Address& address) const;

  Address base{};
  int prefix_bits = 0;
};

// True for addresses of the public internet, and for those within `allowed`.
bool may_connect(const Address& address, std::span<const Network> allowed);

}  // namespace sapwood::media
