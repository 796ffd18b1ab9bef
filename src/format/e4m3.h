// The 8-bit floating-point format with four bits of exponent and three of mantissa.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace sapwood {

inline constexpr float kLargestE4M3 = 448;

// Rounds to the nearest, ties to even. What is too large, and NaN, saturates.
constexpr uint8_t float_to_e4m3(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t size = std::min(bits & 0x7fffffff, std::bit_cast<uint32_t>(kLargestE4M3));
  const uint32_t sign = bits >> 24 & 0x80;
  if (const auto magnitude = std::bit_cast<float>(size); magnitude < 0x1p-6F) {
    // Subnormal: the sum rounds to a multiple of 2^-9, which lands in its last bits.
    return static_cast<uint8_t>(sign | (std::bit_cast<uint32_t>(magnitude + 0x1p14F) & 0xf));
  }
  const uint32_t rounded = (size + 0x7ffff + (size >> 20 & 1)) >> 20;
  return static_cast<uint8_t>(sign | (rounded - (120 << 3)));
}

// The code for NaN, which `float_to_e4m3` never gives, reads as 480.
constexpr float e4m3_to_float(uint8_t code) {
  // The product moves the exponent's bias from 7 to 127, for subnormal numbers too.
  return std::bit_cast<float>((code & 0x80U) << 24 | (code & 0x7fU) << 20) * 0x1p120F;
}

}  // namespace sapwood
