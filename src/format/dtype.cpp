#include "format/dtype.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/check.h"

namespace sapwood {

std::string_view dtype_name(DType dtype) {
  constexpr std::array kNames{"float32", "bfloat16", "float16", "int32", "uint8"};
  return kNames[static_cast<int>(dtype)];
}

float f16_to_float(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t shifted = (bits & 0x7fffU) << 13;
  if ((bits & 0x7c00) == 0x7c00) {
    return std::bit_cast<float>(sign | 0x7f800000U | shifted);
  }
  // The product moves the exponent's bias from 15 to 127, for subnormal numbers too.
  const float magnitude = std::bit_cast<float>(shifted) * 0x1p112F;
  return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(magnitude));
}

void widen(DType dtype, const void* source, std::span<float> out) {
  const auto* halves = static_cast<const uint16_t*>(source);
  if (dtype == DType::kBF16) {
    std::transform(halves, halves + out.size(), out.begin(), bf16_to_float);
  } else if (dtype == DType::kF16) {
    std::transform(halves, halves + out.size(), out.begin(), f16_to_float);
  } else {
    SAPWOOD_CHECK(dtype == DType::kF32);
    std::memcpy(out.data(), source, out.size_bytes());
  }
}

void narrow(std::span<const float> values, DType dtype, void* out) {
  if (dtype == DType::kBF16) {
    std::ranges::transform(values, static_cast<uint16_t*>(out), float_to_bf16);
  } else {
    SAPWOOD_CHECK(dtype == DType::kF32);
    std::memcpy(out, values.data(), values.size_bytes());
  }
}

}  // namespace sapwood
