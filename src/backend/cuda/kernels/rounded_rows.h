// The 8-bit inputs of a product, which the kernel before it writes.
#pragma once

#include <cstdint>

#include "base/arithmetic.h"
#include "format/element.h"

namespace sapwood::cuda {

inline constexpr int kStepColumns = 128;

// E4M3 or I8 codes, with a scale for each step of each row. Of every 16 columns, word t has 2t and
// 2t + 1 in its even bytes, and the columns 8 further on in its odd ones, as in a tile.
struct RoundedRows {
  // A tile's scales are copied from a multiple of four rows on.
  static constexpr int kCopiedScales = 128 + 4;

  Element element = Element::kNone;
  uint8_t* codes = nullptr;  // [rows][steps][128], then scales [steps][rows]
  int rows = 0;
  int steps = 0;

  constexpr explicit operator bool() const { return element != Element::kNone; }
  constexpr int64_t code_bytes() const { return int64_t{rows} * steps * kStepColumns; }
  constexpr int64_t scale_index(int row, int step) const {
    return int64_t{step} * round_up(rows, 4) + row;
  }
  constexpr int64_t bytes() const { return code_bytes() + 4 * scale_index(kCopiedScales, steps); }
};

}  // namespace sapwood::cuda
