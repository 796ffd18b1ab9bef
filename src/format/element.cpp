#include "format/element.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/check.h"
#include "format/dtype.h"
#include "format/e4m3.h"

namespace sapwood {
namespace {

constexpr std::array<float, 16> kE2M1Values{0,     0.5,  1,  1.5,  2,  3,  4,  6,
                                            -0.0F, -0.5, -1, -1.5, -2, -3, -4, -6};
constexpr std::array<float, 16> kNF4Values{-1.0F,        -0.69619280F, -0.52507305F,  -0.39491749F,
                                           -0.28444138F, -0.18477343F, -0.091050036F, 0.0F,
                                           0.079580300F, 0.16093020F,  0.24611230F,   0.33791524F,
                                           0.44070983F,  0.56261700F,  0.72295684F,   1.0F};
constexpr std::array<float, 16> kIQ4NLValues{-127, -104, -83, -65, -49, -35, -22, -10,
                                             1,    13,   25,  38,  53,  69,  89,  113};

float decode_byte(Element element, uint8_t byte) {
  constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
  if (has_code_table(element)) {
    return code_table(element)[byte & 15];
  }
  if (element == Element::kE4M3) {
    return (byte & 0x7f) == 0x7f ? kNaN : e4m3_to_float(byte);
  }
  if (element == Element::kE8M0) {
    return byte == 255 ? kNaN : std::ldexp(1.0F, byte - 127);
  }
  return static_cast<float>(is_unsigned(element) ? byte : static_cast<int8_t>(byte));
}

const std::array<float, 256>& byte_values(Element element) {
  static const auto kTables = [] {
    std::array<std::array<float, 256>, static_cast<int>(Element::kF16)> tables{};
    for (size_t type = 0; type < tables.size(); ++type) {
      for (int byte = 0; byte < 256; ++byte) {
        tables[type][byte] = decode_byte(static_cast<Element>(type), static_cast<uint8_t>(byte));
      }
    }
    return tables;
  }();
  return kTables[static_cast<int>(element)];
}

// Rounds to the nearest, ties to even.
uint16_t float_to_f16(float value) {
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 16 & 0x8000;
  const float magnitude = std::fmin(std::fabs(value), 65504.0F);
  if (magnitude < 0x1p-14F) {
    return static_cast<uint16_t>(sign | std::lrint(magnitude * 0x1p24F));
  }
  const auto bits = std::bit_cast<uint32_t>(magnitude);
  return static_cast<uint16_t>(sign | (((bits + 0xfff + (bits >> 13 & 1)) >> 13) - (112 << 10)));
}

// Ties go to the even code.
uint8_t float_to_e2m1(float value) {
  const float size = std::fabs(value);
  const int code = (size > 0.25F) + (size >= 0.75F) + (size > 1.25F) + (size >= 1.75F) +
                   (size > 2.5F) + (size >= 3.5F) + (size > 5);
  return static_cast<uint8_t>(code | (std::signbit(value) ? 8 : 0));
}

template <class Stored, class Convert>
void encode_each(std::span<const float> values, uint8_t* out, Convert convert) {
  for (size_t index = 0; index < values.size(); ++index) {
    const auto stored = static_cast<Stored>(convert(values[index]));
    std::memcpy(out + index * sizeof stored, &stored, sizeof stored);
  }
}

}  // namespace

std::string_view element_name(Element element) {
  constexpr std::array kNames{"none", "u2",  "u3",     "u4",   "u5",   "u6",  "u7",   "i6", "i8",
                              "e2m1", "nf4", "iq4_nl", "e4m3", "e8m0", "f16", "bf16", "f32"};
  return kNames[static_cast<int>(element)];
}

const std::array<float, 16>& code_table(Element element) {
  SAPWOOD_CHECK(has_code_table(element));
  return element == Element::kE2M1 ? kE2M1Values
                                   : (element == Element::kNF4 ? kNF4Values : kIQ4NLValues);
}

void decode_elements(Element element, const uint8_t* stored, std::span<float> out) {
  if (element == Element::kF32) {
    std::memcpy(out.data(), stored, out.size_bytes());
  } else if (element_bits(element) == 16) {
    for (size_t index = 0; index < out.size(); ++index) {
      const auto half = static_cast<uint16_t>(stored[2 * index] | stored[2 * index + 1] << 8);
      out[index] = element == Element::kF16 ? f16_to_float(half) : bf16_to_float(half);
    }
  } else {
    const std::array<float, 256>& values = byte_values(element);
    std::transform(stored, stored + out.size(), out.begin(),
                   [&](uint8_t byte) { return values[byte]; });
  }
}

void encode_elements(std::span<const float> values, Element element, uint8_t* out) {
  switch (element) {
    case Element::kF32:
      return encode_each<float>(values, out, [](float value) { return value; });
    case Element::kBF16:
      return encode_each<uint16_t>(values, out, [](float value) { return float_to_bf16(value); });
    case Element::kF16:
      return encode_each<uint16_t>(values, out, [](float value) { return float_to_f16(value); });
    case Element::kE4M3:
      return encode_each<uint8_t>(values, out, [](float value) { return float_to_e4m3(value); });
    case Element::kE2M1:
      return encode_each<uint8_t>(values, out, [](float value) { return float_to_e2m1(value); });
    case Element::kE8M0:
      return encode_each<uint8_t>(values, out, [](float value) {
        return std::fmin(std::fmax(std::round(std::log2(value)) + 127, 0.0F), 254.0F);
      });
    default:
      SAPWOOD_CHECK(is_integer(element));
      const int count = 1 << element_bits(element);
      const auto least = static_cast<float>(is_unsigned(element) ? 0 : -(count >> 1));
      const float most = least + static_cast<float>(count - 1);
      // The sum rounds to an integer, ties to even, which lands in its last bits.
      encode_each<uint8_t>(values, out, [=](float value) {
        return std::bit_cast<uint32_t>(std::min(most, std::max(least, value)) + 0x1.8p23F);
      });
  }
}

}  // namespace sapwood
