// Integer arithmetic that host code and kernels share.
#pragma once

#include <cstdint>

namespace sapwood {

template <class T, class U>
constexpr T ceil_div(T value, U divisor) {
  return static_cast<T>((value + divisor - 1) / divisor);
}

template <class T, class U>
constexpr T round_up(T value, U multiple) {
  return static_cast<T>(ceil_div(value, multiple) * multiple);
}

// SplitMix64's finalizer: a bijection in which every input bit reaches every output bit.
constexpr uint64_t mix_bits(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebULL;
  return bits ^ (bits >> 31);
}

// The `index`-th random word of the stream named by `seed`, computed without the ones before it.
constexpr uint64_t random_bits(uint64_t seed, uint64_t index) {
  return mix_bits(seed + (index + 1) * 0x9e3779b97f4a7c15ULL);
}

}  // namespace sapwood
