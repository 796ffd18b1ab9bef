// Values as E4M3 codes, in groups that share a float32 scale, and the cache rows made of them.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "base/arithmetic.h"
#include "format/e4m3.h"

namespace sapwood {

inline constexpr int kScaleGroup = 128;

// The least power of two, from 2^-100 to 2^7, at which codes reach `largest`. Being one, it makes
// every scaled code exact in bfloat16.
constexpr float scale_for(float largest) {
  const uint32_t exponent = (std::bit_cast<uint32_t>(largest / kLargestE4M3) + 0x7fffff) >> 23;
  return std::bit_cast<float>(std::clamp(exponent, 127U - 100, 127U + 7) << 23);
}

// A row of latent attention: the latent's codes, their scales, then the rotary key in bfloat16.
// That makes 656 bytes of 512 + 64 values.
struct PackedLatentRow {
  int latent_size = 0;
  int rotary_size = 0;

  constexpr int scales_offset() const { return round_up(latent_size, kScaleGroup); }
  constexpr int rotary_offset() const {
    return scales_offset() + 4 * ceil_div(latent_size, kScaleGroup);
  }
  constexpr int bytes() const { return rotary_offset() + 2 * rotary_size; }
};

// A page of index keys: the codes of each key, then the scales of each.
struct PackedKeyPage {
  int keys = 0;
  int key_size = 0;

  constexpr int groups() const { return ceil_div(key_size, kScaleGroup); }
  constexpr int code_bytes() const { return groups() * kScaleGroup; }  // of a key
  constexpr int scale_bytes() const { return groups() * 4; }
  constexpr int bytes() const { return round_up(keys * (code_bytes() + scale_bytes()), 16); }

  // From the start of the plane, for the key with this number in it.
  constexpr int64_t codes_offset(int key) const {
    return int64_t{key / keys} * bytes() + key % keys * code_bytes();
  }
  constexpr int64_t scales_offset(int key) const {
    return int64_t{key / keys} * bytes() + keys * code_bytes() + key % keys * scale_bytes();
  }
};

}  // namespace sapwood
