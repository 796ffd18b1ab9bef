// A token on its way to another rank: its experts, their weights, and its row, which may be
// quantized. All of this works on host memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "format/element.h"
#include "ops/moe.h"

namespace sapwood {

// That of the tokens from `first` on.
inline Routing routing_from(Routing routing, int first, int slots) {
  const int64_t pairs = int64_t{first} * slots;
  return {routing.experts + pairs, routing.weights + pairs};
}

struct ParcelFormat {
  int width = 0;
  int slots = 0;
  // kF32 or kBF16: the values themselves.
  // kE4M3: a float32 scale for each 128 codes.
  // kE2M1: as NVFP4, an E4M3 scale for each 16 codes, and a float32 factor for the row.
  Element code = Element::kF32;

  int bytes() const;

  // `routing` is that of this one token.
  void pack(std::span<const float> row, Routing routing, std::byte* parcel) const;
  void unpack(const std::byte* parcel, std::span<float> row, Routing routing) const;

  // A blank parcel fills a place that no token took. It needs a slot.
  static void make_blank(std::byte* parcel);
  static bool is_blank(const std::byte* parcel);
};

}  // namespace sapwood
