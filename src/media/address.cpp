#include "media/address.h"

#include <arpa/inet.h>

#include <algorithm>
#include <charconv>
#include <initializer_list>
#include <string>

namespace sapwood::media {
namespace {

constexpr int kAddressBits = 128;
constexpr int kIpv4Bits = 32;
constexpr int kIpv4Offset = 12;
constexpr Address kMappedPrefix = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xFF, 0xFF};

bool is_within(const Address& address, std::initializer_list<std::string_view> networks) {
  return std::ranges::any_of(
      networks, [&](std::string_view text) { return Network::parse(text)->contains(address); });
}

Address embedded_ipv4(const Address& address, int offset) {
  Address mapped = kMappedPrefix;
  std::copy_n(address.begin() + offset, 4, mapped.begin() + kIpv4Offset);
  return mapped;
}

// By IANA's registries of special-purpose addresses.
bool is_public(const Address& address) {
  if (is_within(address, {"0.0.0.0/0"})) {
    return !is_within(address, {"0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8",
                                "169.254.0.0/16", "172.16.0.0/12", "192.0.0.0/24", "192.0.2.0/24",
                                "192.88.99.0/24", "192.168.0.0/16", "198.18.0.0/15",
                                "198.51.100.0/24", "203.0.113.0/24", "224.0.0.0/3"});
  }
  // NAT64 and 6to4 lead to the IPv4 address that they carry.
  if (is_within(address, {"64:ff9b::/96"})) {
    return is_public(embedded_ipv4(address, kIpv4Offset));
  }
  if (is_within(address, {"2002::/16"})) {
    return is_public(embedded_ipv4(address, 2));
  }
  return is_within(address, {"2000::/3"}) &&
         !is_within(address, {"2001::/23", "2001:db8::/32", "3fff::/20"});
}

}  // namespace

std::optional<Address> parse_address(std::string_view text) {
  const std::string terminated(text);
  Address address = kMappedPrefix;
  const bool is_valid = inet_pton(AF_INET, terminated.c_str(), &address[kIpv4Offset]) == 1 ||
                        inet_pton(AF_INET6, terminated.c_str(), address.data()) == 1;
  return is_valid ? std::optional(address) : std::nullopt;
}

std::optional<Network> Network::parse(std::string_view text) {
  const size_t slash = text.find('/');
  const std::optional<Address> base = parse_address(text.substr(0, slash));
  const int most_bits = text.find(':') == std::string_view::npos ? kIpv4Bits : kAddressBits;
  int bits = most_bits;
  if (slash != std::string_view::npos) {
    const char* end = text.data() + text.size();
    const auto [stop, error] = std::from_chars(text.data() + slash + 1, end, bits);
    bits = error == std::errc() && stop == end ? bits : -1;
  }
  if (!base || bits < 0 || bits > most_bits) {
    return std::nullopt;
  }
  return Network{*base, kAddressBits - most_bits + bits};
}

bool Network::contains(const Address& address) const {
  for (int bit = 0; bit < prefix_bits; ++bit) {
    if (((address[bit / 8] ^ base[bit / 8]) & (0x80 >> bit % 8)) != 0) {
      return false;
    }
  }
  return true;
}

bool may_connect(const Address& address, std::span<const Network> allowed) {
  return is_public(address) || std::ranges::any_of(allowed, [&](const Network& network) {
           return network.contains(address);
         });
}

}  // namespace sapwood::media
