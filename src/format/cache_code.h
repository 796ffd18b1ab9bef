// The 8-bit floating-point formats in which attention can cache keys and values.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <string_view>

#include "format/e4m3.h"

namespace sapwood {

enum class CacheCode : uint8_t { kNone, kE4M3, kE5M2 };

constexpr std::string_view cache_code_name(CacheCode code) {
  return code == CacheCode::kE5M2 ? "e5m2" : "e4m3";
}

constexpr int mantissa_bits(CacheCode code) {
  return code == CacheCode::kE5M2 ? 2 : 3;
}

// How far the exponent's bias lies below that of float32 and bfloat16.
constexpr int bias_shortfall(CacheCode code) {
  return code == CacheCode::kE5M2 ? 112 : 120;
}

inline constexpr float kLargestE5M2 = 57344;

// Rounds to the nearest, ties to even. What is too large, and NaN, saturates.
constexpr uint8_t float_to_code(CacheCode code, float value) {
  if (code == CacheCode::kE4M3) {
    return float_to_e4m3(value);
  }
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t size = std::min(bits & 0x7fffffff, std::bit_cast<uint32_t>(kLargestE5M2));
  const uint32_t sign = bits >> 24 & 0x80;
  if (const auto magnitude = std::bit_cast<float>(size); magnitude < 0x1p-14F) {
    // Subnormal: the sum rounds to a multiple of 2^-16, which lands in its last bits.
    return static_cast<uint8_t>(sign | (std::bit_cast<uint32_t>(magnitude + 0x1p7F) & 0x7));
  }
  const uint32_t rounded = (size + 0xfffff + (size >> 21 & 1)) >> 21;
  return static_cast<uint8_t>(sign | (rounded - (bias_shortfall(code) << 2)));
}

// The codes for infinity and NaN read as large numbers.
constexpr float code_to_float(CacheCode code, uint8_t byte) {
  const uint32_t bits = (byte & 0x80U) << 24 | (byte & 0x7fU) << (23 - mantissa_bits(code));
  return std::bit_cast<float>(bits) * std::bit_cast<float>((127 + bias_shortfall(code)) << 23);
}

}  // namespace sapwood
