// The one description of a quantized matrix. Readers translate each scheme into it, and kernels are
// chosen by it, so neither knows the other.
//
// A matrix has up to six fields. Each is a grid with one element for each block of the matrix:
//
//   value = (code - zero) * scale * super_scale + offset * super_offset
//
// An absent zero is the format's constant `zero`, an absent offset 0, and an absent factor 1.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "base/arithmetic.h"
#include "format/element.h"

namespace sapwood {

enum class Field : uint8_t { kCodes, kScales, kZeros, kOffsets, kSuperScales, kSuperOffsets };

inline constexpr std::array kFields{Field::kCodes,   Field::kScales,      Field::kZeros,
                                    Field::kOffsets, Field::kSuperScales, Field::kSuperOffsets};

struct Grid {
  static constexpr int kAll = 0;

  Element element = Element::kNone;
  int columns = kAll;  // of a block; the last one of a row may be narrower
  // Every row is handed over with its own copy of its elements, so this may be ignored. It promises
  // that the copies are equal in each run of this many rows, counted from the weight's first.
  int rows = 1;

  constexpr explicit operator bool() const { return element != Element::kNone; }
  constexpr int64_t block_columns(int64_t width) const { return columns == kAll ? width : columns; }
  // In a row of the matrix that has `width` values.
  constexpr int64_t blocks(int64_t width) const {
    return *this ? ceil_div(width, block_columns(width)) : 0;
  }
  bool operator==(const Grid&) const = default;
};

// How the checkpoint's producer meant the inputs of a product to be rounded. A kernel may keep them
// more precise than this, and may find scales itself where the checkpoint has a static one.
struct InputFormat {
  // E4M3, I8 or E2M1. With none, a back end chooses; BF16 keeps it from rounding any further.
  Element element = Element::kNone;
  int columns = Grid::kAll;  // of a token that share a scale
  bool is_static = false;    // one scale for all tokens: the weight's `input_scale`

  bool operator==(const InputFormat&) const = default;
};

struct WeightFormat {
  Element code = Element::kNone;
  int zero = 0;  // of unsigned codes with no `zeros`
  Grid scales;
  Grid zeros;    // of the codes' type, in the blocks of `scales`
  Grid offsets;  // in the blocks of `scales`
  Grid super_scales;
  Grid super_offsets;  // in the blocks of `super_scales`
  InputFormat inputs;

  constexpr Grid grid(Field field) const {
    return std::array{
        Grid{code, 1}, scales, zeros, offsets, super_scales, super_offsets}[static_cast<int>(
        field)];
  }
  // Any field but the codes.
  constexpr Grid& grid_of_blocks(Field field) {
    return *std::array{&scales, &zeros, &offsets, &super_scales,
                       &super_offsets}[static_cast<int>(field) - 1];
  }

  // As handed over, codes of up to 4 bits lie two to a byte, the even column in the low half. Every
  // other element takes whole bytes.
  constexpr bool has_nibbles() const { return element_bits(code) <= 4; }
  constexpr int64_t row_bytes(Field field, int64_t width) const {
    if (field == Field::kCodes && has_nibbles()) {
      return ceil_div(width, 2);
    }
    return grid(field).blocks(width) * ceil_div(element_bits(grid(field).element), 8);
  }

  // "u4, f16 scales per 128, zeros"
  std::string description() const;
  bool operator==(const WeightFormat&) const = default;
};

}  // namespace sapwood
