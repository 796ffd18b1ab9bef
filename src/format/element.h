// The number types that quantized weights are made of: their codes, scales and zero points.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

namespace sapwood {

// Integers of 8 bits are always signed, and narrower codes always unsigned: readers shift them.
enum class Element : uint8_t {
  kNone,
  kU2,
  kU3,
  kU4,
  kU5,
  kU6,
  kU7,
  kI6,  // only as a scale, sign-extended to a byte
  kI8,
  kE2M1,  // this and the next two index `code_table`
  kNF4,
  kIQ4NL,
  kE4M3,
  kE8M0,  // 2^(byte - 127); 255 is NaN
  kF16,
  kBF16,
  kF32,
};

// How many bits carry information.
constexpr int element_bits(Element element) {
  constexpr std::array kBits{0, 2, 3, 4, 5, 6, 7, 6, 8, 4, 4, 4, 8, 8, 16, 16, 32};
  return kBits[static_cast<int>(element)];
}

constexpr bool is_unsigned(Element element) {
  return element >= Element::kU2 && element <= Element::kU7;
}
constexpr bool is_integer(Element element) {
  return element >= Element::kU2 && element <= Element::kI8;
}
constexpr bool has_code_table(Element element) {
  return element >= Element::kE2M1 && element <= Element::kIQ4NL;
}

// "u4", "e4m3"
std::string_view element_name(Element element);

// The values of the 16 codes of E2M1, NF4 or IQ4_NL.
const std::array<float, 16>& code_table(Element element);

// `stored` holds `out.size()` elements, each in whole bytes. It need not be aligned.
void decode_elements(Element element, const uint8_t* stored, std::span<float> out);

// Writes the nearest element to each value, in whole bytes. What is too large saturates.
void encode_elements(std::span<const float> values, Element element, uint8_t* out);

}  // namespace sapwood
