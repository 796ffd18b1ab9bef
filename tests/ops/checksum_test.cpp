// A checksum is the same wherever the memory lies, and sees what goes wrong with weights.
#include <cstring>
#include <set>

#include "ops/device.h"

namespace sapwood {
namespace {

using Checksum = TargetTest;

Region region_of(const float* values, int64_t bytes) {
  return {reinterpret_cast<const std::byte*>(values), static_cast<size_t>(bytes)};
}

TEST_P(Checksum, IsTheSumOfItsTermsAtAnyLength) {
  Device device(GetParam(), {});
  const Floats values = noise(1, 1 << 20);
  const float* placed = device.put(values);
  for (const int64_t bytes : {0, 1, 8, 15, 16, 27, 8200, (4 << 20) - 3, 4 << 20}) {
    const Region host = region_of(values.data(), bytes);
    uint64_t expected = checksum_tail(host.data(), bytes);
    for (int64_t index = 0; index < bytes / 8; ++index) {
      uint64_t word = 0;
      std::memcpy(&word, &host[8 * index], sizeof(word));
      expected += checksum_term(word, index);
    }
    EXPECT_EQ(device->checksum(region_of(placed, bytes)), expected) << bytes << " bytes";
  }
}

TEST_P(Checksum, SeesASignASwapAndAnAddedZero) {
  Device device(GetParam(), {});
  const std::vector<Floats> variants = {{1, 2, 3, 4}, {1, -2, 3, 4},   {1, -2, 3, -4},
                                        {3, 4, 1, 2}, {1, 2, 3, 4, 0}, {1, 2, 3, 4, 0, 0}};
  std::set<uint64_t> sums;
  for (const Floats& values : variants) {
    sums.insert(device->checksum(region_of(device.put(values), 4 * std::ssize(values))));
  }
  EXPECT_EQ(sums.size(), variants.size());
}

SAPWOOD_ON_ALL_TARGETS(Checksum);

}  // namespace
}  // namespace sapwood
