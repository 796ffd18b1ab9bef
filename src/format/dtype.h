// Element types, and conversions between the floating-point ones.
#pragma once

#include <bit>
#include <cstdint>
#include <span>
#include <string_view>

namespace sapwood {

enum class DType : uint8_t { kF32, kBF16, kF16, kI32, kU8 };

constexpr int element_bytes(DType dtype) {
  return dtype == DType::kU8 ? 1 : dtype == DType::kBF16 || dtype == DType::kF16 ? 2 : 4;
}

// As PyTorch spells it: "bfloat16".
std::string_view dtype_name(DType dtype);

constexpr float bf16_to_float(uint16_t bits) {
  return std::bit_cast<float>(static_cast<uint32_t>(bits) << 16);
}

// Rounds to the nearest, ties to even.
constexpr uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7fffffff) > 0x7f800000) {
    return 0x7fc0;  // rounding could carry a NaN into infinity
  }
  return static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

float f16_to_float(uint16_t bits);

// `source` holds `out.size()` elements of float32, bfloat16 or float16.
void widen(DType dtype, const void* source, std::span<float> out);

// `out` receives `values.size()` elements of float32 or bfloat16.
void narrow(std::span<const float> values, DType dtype, void* out);

}  // namespace sapwood
