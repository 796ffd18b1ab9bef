// The address rule as a pure function. Nothing here opens a socket.
#include "media/address.h"

#include <gtest/gtest.h>

#include <vector>

namespace sapwood::media {
namespace {

bool allows(const char* address, std::initializer_list<const char*> networks = {}) {
  std::vector<Network> allowed;
  for (const char* network : networks) {
    allowed.push_back(Network::parse(network).value());
  }
  return may_connect(parse_address(address).value(), allowed);
}

TEST(Address, WhatIsNotThePublicInternetIsRefused) {
  for (const char* address : {"0.0.0.0",
                              "10.0.0.1",
                              "10.255.255.255",
                              "100.64.0.0",
                              "100.127.255.255",
                              "127.0.0.1",
                              "127.255.0.9",
                              "169.254.0.1",
                              "169.254.255.255",
                              "172.16.0.0",
                              "172.31.255.255",
                              "192.0.0.8",
                              "192.168.1.1",
                              "198.19.0.1",
                              "224.0.0.1",
                              "255.255.255.255",
                              "::",
                              "::1",
                              "fc00::1",
                              "fdff::1",
                              "fe80::1",
                              "fec0::1",
                              "ff02::1",
                              "2001::1",
                              "2001:db8::1"}) {
    EXPECT_FALSE(allows(address)) << address;
  }
}

TEST(Address, TheNeighboursOfThoseNetworksAreAllowed) {
  for (const char* address : {"9.255.255.255", "11.0.0.0", "100.63.255.255", "100.128.0.0",
                              "128.0.0.0", "169.255.0.0", "172.15.255.255", "172.32.0.0",
                              "192.169.0.0", "223.255.255.255", "2001:200::1", "2a00::1"}) {
    EXPECT_TRUE(allows(address)) << address;
  }
}

TEST(Address, AnIpv4AddressWithinIpv6IsJudgedAsItself) {
  for (const char* address : {"::ffff:127.0.0.1", "::ffff:a00:1", "::127.0.0.1", "64:ff9b::a00:1",
                              "64:ff9b:1::b00:1", "2002:7f00:1::", "2002:c0a8:101::1"}) {
    EXPECT_FALSE(allows(address)) << address;
  }
  for (const char* address : {"::ffff:11.0.0.1", "64:ff9b::b00:1", "2002:b00:1::"}) {
    EXPECT_TRUE(allows(address)) << address;
  }
}

TEST(Address, AListedNetworkAdmitsItselfAndNoMore) {
  EXPECT_TRUE(allows("10.1.127.255", {"::1", "10.1.0.0/17"}));
  EXPECT_FALSE(allows("10.1.128.0", {"::1", "10.1.0.0/17"}));
  EXPECT_TRUE(allows("::1", {"::1"}));
  EXPECT_FALSE(allows("127.0.0.2", {"127.0.0.1"}));
  EXPECT_FALSE(allows("fe80::1", {"0.0.0.0/0"}));
}

TEST(Address, AMalformedNetworkIsNone) {
  for (const char* text : {"", "/8", "10.0.0", "10.0.0.0/", "10.0.0.0/33", "10.0.0.0/-1",
                           "10.0.0.0/8x", "::/129", "localhost"}) {
    EXPECT_FALSE(Network::parse(text)) << text;
  }
}

}  // namespace
}  // namespace sapwood::media
