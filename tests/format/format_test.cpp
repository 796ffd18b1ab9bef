// Number formats, tensor views, weight sources and cache sizes.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "format/cache_layout.h"
#include "format/e4m3.h"
#include "format/tensor.h"
#include "format/weight.h"

namespace sapwood {
namespace {

TEST(Float16, EveryValueWidensAsTheStandardDefinesIt) {
  for (int bits = 0; bits < 0x10000; ++bits) {
    const int exponent = bits >> 10 & 31;
    const int fraction = bits & 1023;
    const float widened = f16_to_float(bits);
    ASSERT_EQ(std::signbit(widened), bits >= 0x8000);
    if (exponent == 31) {
      ASSERT_TRUE(fraction == 0 ? std::isinf(widened) : std::isnan(widened));
    } else {
      ASSERT_EQ(std::abs(widened), exponent == 0 ? std::ldexp(fraction, -24)
                                                 : std::ldexp(1024 + fraction, exponent - 25));
    }
  }
}

TEST(BFloat16, RoundsToTheNearestAndTiesToEven) {
  const auto round = [](uint32_t bits) { return float_to_bf16(std::bit_cast<float>(bits)); };
  for (uint32_t below = 0; below < 0x7f80; ++below) {
    ASSERT_EQ(float_to_bf16(-bf16_to_float(below)), below | 0x8000);
    ASSERT_EQ(round(below << 16 | 0x7fff), below);
    ASSERT_EQ(round(below << 16 | 0x8000), below + below % 2);
    ASSERT_EQ(round(below << 16 | 0x8001), below + 1);
  }
}

TEST(BFloat16, KeepsInfinitiesAndNaNsApart) {
  EXPECT_EQ(bf16_to_float(float_to_bf16(-INFINITY)), -INFINITY);
  for (const uint32_t bits : {0x7f800001U, 0x7fffffffU, 0xffffffffU}) {
    EXPECT_TRUE(std::isnan(bf16_to_float(float_to_bf16(std::bit_cast<float>(bits)))));
  }
}

TEST(Tensor, RangesViewTheSameMemory) {
  std::array<uint16_t, 24> values{};
  const Tensor part =
      Tensor::dense(values.data(), DType::kBF16, 4, 6).column_range(2, 3).row_range(1, 2);
  EXPECT_EQ(part.rows, 2);
  EXPECT_EQ(part.columns, 3);
  EXPECT_EQ(part.row<uint16_t>(1), &values[2 * 6 + 2]);
}

TEST(TensorDeathTest, ARangeOutsideTheViewAborts) {
  const Tensor tensor = Tensor::dense(nullptr, DType::kF32, 4, 6);
  EXPECT_DEATH(tensor.row_range(3, 2), "broken invariant");
  EXPECT_DEATH(tensor.column_range(-1, 2), "broken invariant");
}

TEST(WeightSource, ConvertsARangeLongerThanItsBuffer) {
  std::vector<float> values(150'000);
  std::iota(values.begin(), values.end(), 0.0F);
  const WeightSource source = WeightSource::from_values("w", {3, 5, 10'000}, values);
  EXPECT_EQ(source.rows(), 15);
  EXPECT_EQ(source.to_floats(), values);

  std::vector<uint16_t> narrowed(140'001, 0xffff);
  source.read_as(DType::kBF16, 7, 140'000, narrowed.data());
  for (int index = 0; index < 140'000; ++index) {
    ASSERT_EQ(narrowed[index], float_to_bf16(values[7 + index]));
  }
  EXPECT_EQ(narrowed.back(), 0xffff);
}

TEST(WeightSource, NoiseReadsAsADeviceWouldDrawIt) {
  const RandomFill fill{.seed = 5, .mean = 1, .spread = 0.5};
  const WeightSource source = WeightSource::from_noise("w", {10'000}, fill);
  std::vector<float> values(9'000);
  source.read_as(DType::kF32, 1'000, 9'000, values.data());
  for (int index = 0; index < 9'000; ++index) {
    ASSERT_EQ(values[index], bf16_to_float(float_to_bf16(source.noise->at(1'000 + index))));
  }
  EXPECT_NEAR(std::ranges::min(values), 0.5, 0.01);
  EXPECT_NEAR(std::ranges::max(values), 1.5, 0.01);
  EXPECT_NEAR(std::accumulate(values.begin(), values.end(), 0.0) / 9'000, 1, 0.01);
}

TEST(CacheGroup, APageCoversEveryPlaneOfEveryLayer) {
  const CacheGroup group{
      .planes = {{.page_bytes = int64_t{1} << 30, .layers = 8}, {.page_bytes = 132, .layers = 3}}};
  EXPECT_EQ(group.page_bytes(), (int64_t{8} << 30) + 396);
}

TEST(E4M3, EveryValueRoundsToTheNearestCodeWithTiesToEven) {
  EXPECT_EQ(e4m3_to_float(0x01), 0x1p-9F);
  EXPECT_EQ(e4m3_to_float(0x38), 1);
  EXPECT_EQ(e4m3_to_float(0xfe), -kLargestE4M3);
  for (int code = 0; code < 0x7e; ++code) {
    const float middle = (e4m3_to_float(code) + e4m3_to_float(code + 1)) / 2;
    EXPECT_EQ(float_to_e4m3(e4m3_to_float(code)), code);
    EXPECT_EQ(float_to_e4m3(std::nextafter(middle, 0.0F)), code);
    EXPECT_EQ(float_to_e4m3(middle), code + code % 2);
    EXPECT_EQ(float_to_e4m3(-std::nextafter(middle, kLargestE4M3)), 0x80 + code + 1);
  }
}

TEST(E4M3, WhatIsTooLargeSaturates) {
  EXPECT_EQ(float_to_e4m3(1e9F), 0x7e);
  EXPECT_EQ(float_to_e4m3(-INFINITY), 0xfe);
}

}  // namespace
}  // namespace sapwood
