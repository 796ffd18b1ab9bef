#include "format/cache_code.h"

#include <gtest/gtest.h>

#include <cmath>

#include "format/dtype.h"

namespace sapwood {
namespace {

constexpr CacheCode kCode = CacheCode::kE5M2;
constexpr int kInfinityCode = 0x7c;

TEST(E5M2, IsTheHighByteOfAFloat16) {
  for (int byte = 0; byte < kInfinityCode; ++byte) {
    EXPECT_EQ(code_to_float(kCode, byte), f16_to_float(byte << 8));
    EXPECT_EQ(code_to_float(kCode, byte | 0x80), -f16_to_float(byte << 8));
  }
}

TEST(E5M2, RoundsToTheNearestWithTiesToEven) {
  for (int byte = 0; byte + 1 < kInfinityCode; ++byte) {
    const float middle = (code_to_float(kCode, byte) + code_to_float(kCode, byte + 1)) / 2;
    EXPECT_EQ(float_to_code(kCode, std::nextafter(middle, 0.0F)), byte);
    EXPECT_EQ(float_to_code(kCode, middle), byte + byte % 2);
    EXPECT_EQ(float_to_code(kCode, -std::nextafter(middle, INFINITY)), (byte + 1) | 0x80);
  }
}

TEST(E5M2, Saturates) {
  EXPECT_EQ(code_to_float(kCode, float_to_code(kCode, -INFINITY)), -kLargestE5M2);
  EXPECT_EQ(code_to_float(kCode, float_to_code(kCode, NAN)), kLargestE5M2);
}

}  // namespace
}  // namespace sapwood
