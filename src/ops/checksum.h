// A hash of memory that a device can compute where the memory lies, at the speed of reading it.
//
// Each 8-byte word is mixed with its index, and the results are summed, so any division of the work
// gives the same value. A change to one word always shows, and any other accident goes unseen with
// a chance of 2^-64. It is no defence against forgery, and is never stored.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace sapwood {

// In the back end's memory. It starts at a multiple of 16 bytes.
using Region = std::span<const std::byte>;

// A bijection in which every bit reaches every other.
constexpr uint64_t scramble(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

constexpr uint64_t checksum_term(uint64_t word, uint64_t index) {
  return scramble(word + (index + 1) * 0x9e3779b97f4a7c15);
}

// The term of the bytes after the last whole word, and of their number.
constexpr uint64_t checksum_tail(const std::byte* data, int64_t bytes) {
  uint64_t word = 0;
  for (int64_t byte = bytes / 8 * 8; byte < bytes; ++byte) {
    word |= static_cast<uint64_t>(data[byte]) << byte % 8 * 8;
  }
  return checksum_term(word | static_cast<uint64_t>(bytes % 8) << 56, bytes / 8);
}

}  // namespace sapwood
