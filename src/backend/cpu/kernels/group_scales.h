// Turning the fields of a quantized panel into one float32 scale and offset for each group, so that
// products need to know nothing else about a format.
#pragma once

#include <utility>

#include "backend/cpu/code_layout.h"
#include "backend/cpu/kernels/narrow_loads.h"

SAPWOOD_BEGIN_KERNELS

// kU4 stands for all nibbles, and kI8 for all wider integers.
template <Element kElement>
[[gnu::always_inline]] inline Floats read_elements(const uint8_t* field, unsigned row, int column) {
  const int64_t index = int64_t{row} * kPanelColumns + column;
  if constexpr (kElement == Element::kNone) {
    return splat(1);
  } else if constexpr (kElement == Element::kU4) {
    const Integers pairs = load_bytes(field + row / 2 * kPanelColumns + column);
    return __builtin_convertvector(pairs >> static_cast<int>(row % 2 * 4) & 15, Floats);
  } else if constexpr (kElement == Element::kI8) {
    return __builtin_convertvector(load_bytes(field + index), Floats);
  } else if constexpr (kElement == Element::kE4M3) {
    const Integers codes = load_bytes(field + index);
    const Integers size = codes & 0x7f;
    const Floats subnormal = __builtin_convertvector(size, Floats) * 0x1p-9F;
    const Floats magnitude = size < 8 ? subnormal : Floats((size << 20) + (120 << 23));
    return Floats(Words(magnitude) | (Words(codes) & 0x80000000) | Words(size == 0x7f));
  } else if constexpr (kElement == Element::kE8M0) {  // 2^-127 reads as 0
    const Integers exponents = load_bytes(field + index) & 255;
    return Floats(exponents << 23 | (exponents == 255));
  } else if constexpr (kElement == Element::kF16) {
    return load_float16(field + 2 * index);
  } else if constexpr (kElement == Element::kBF16) {
    return load_bfloat16(field + 2 * index);
  } else {
    return load(field + 4 * index);
  }
}

using ColumnValues = float[kPanelColumns];

// Walks through the elements of a field as groups go by.
struct FieldCursor {
  FieldCursor(int group, int period)
      : period(period), row(group / period), left(period - group % period) {}

  void advance() {
    const bool ends = left == 1;
    left = ends ? period : left - 1;
    row += ends ? 1 : 0;
  }

  int period;
  int row;
  int left;
};

// For a chunk of a panel's blocks. A weight is (byte - layout.zero) * scale + offset.
class alignas(kLineBytes) GroupScales {
 public:
  static constexpr int kMaxBlocks = 16;

  // Memory stays busy meanwhile with the same elements of `next_panel`, and the first `next_codes`.
  void read(const CodeLayout& layout, const Word* panel, int first_block, int blocks,
            const Word* next_panel, const Word* next_codes) {
    const int first = first_block * layout.block_groups;
    Span span = {layout,
                 reinterpret_cast<const uint8_t*>(panel),
                 (next_panel - panel) * int64_t{sizeof(Word)},
                 reinterpret_cast<const std::byte*>(next_codes),
                 blocks * layout.block_groups,
                 {first, layout.scale_groups},
                 {first, layout.super_groups}};
    read_levels(span, Field::kScales, Field::kSuperScales, layout.step, scales);
    if (layout.format.offsets) {
      read_levels(span, Field::kOffsets, Field::kSuperOffsets, 1, offsets);
    }
    if (layout.format.zeros) {
      subtract_zeros(span);
    }
  }

  ColumnValues scales[2 * kMaxBlocks];
  ColumnValues offsets[2 * kMaxBlocks];  // only if the layout has any

 private:
  static constexpr int kVectors = kPanelColumns / kLanes;

  struct Span {
    const CodeLayout& layout;
    const uint8_t* panel;
    int64_t ahead_bytes;
    const std::byte* next_codes;
    int groups;
    FieldCursor fine;
    FieldCursor coarse;
  };

  // Writes `count` products of `factors` and the field's elements.
  template <Element kElement>
  static void multiply_rows(Span& span, const uint8_t* field, FieldCursor& cursor, int count,
                            const float* factors, ColumnValues* out) {
    constexpr int kRowBytes = element_bits(kElement) * kPanelColumns / 8;
    const uint8_t* next_field = field + span.ahead_bytes;
    const std::byte* next_codes = span.next_codes;
    FieldCursor at = cursor;
    Floats held[kVectors];
    SAPWOOD_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      held[vector] = load(factors + vector * kLanes);
    }
    for (; count > 0; --count, ++out, at.advance(), next_codes += 2 * kLineBytes) {
      prefetch(next_codes);
      prefetch(next_codes + kLineBytes);
      SAPWOOD_UNROLL
      for (int byte = 0; byte < kRowBytes; byte += kLineBytes) {
        prefetch(next_field + at.row * kRowBytes + byte);
      }
      SAPWOOD_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        store(*out + vector * kLanes,
              held[vector] * read_elements<kElement>(field, at.row, vector * kLanes));
      }
    }
    cursor = at;
    span.next_codes = next_codes;
  }

  static auto multiplier_for(Element element) {
    switch (element) {
      case Element::kNone:
        return &multiply_rows<Element::kNone>;
      case Element::kE4M3:
        return &multiply_rows<Element::kE4M3>;
      case Element::kE8M0:
        return &multiply_rows<Element::kE8M0>;
      case Element::kF16:
        return &multiply_rows<Element::kF16>;
      case Element::kBF16:
        return &multiply_rows<Element::kBF16>;
      case Element::kF32:
        return &multiply_rows<Element::kF32>;
      default:
        return element_bits(element) <= 4 ? &multiply_rows<Element::kU4>
                                          : &multiply_rows<Element::kI8>;
    }
  }

  [[gnu::always_inline]] static void multiply_field(Span& span, Field field, FieldCursor& cursor,
                                                    int count, const float* factors,
                                                    ColumnValues* out) {
    multiplier_for(span.layout.element_of(field))(span, span.panel + span.layout.start_of(field),
                                                  cursor, count, factors, out);
  }

  static void fill(ColumnValues values, float value) {
    SAPWOOD_UNROLL
    for (int column = 0; column < kPanelColumns; column += kLanes) {
      store(values + column, splat(value));
    }
  }

  static void read_levels(Span& span, Field lower, Field upper, float constant, ColumnValues* out) {
    alignas(kLineBytes) ColumnValues constants;
    alignas(kLineBytes) ColumnValues factors;
    fill(constants, constant);
    FieldCursor fine = span.fine;
    int count = span.coarse.left;
    for (int group = 0, row = span.coarse.row; group < span.groups; ++row) {
      FieldCursor one(row, 1);
      multiply_field(span, upper, one, 1, constants, &factors);
      multiply_field(span, lower, fine, std::min(count, span.groups - group), factors, out + group);
      group += std::exchange(count, span.coarse.period);
    }
  }

  void subtract_zeros(Span& span) {
    alignas(kLineBytes) ColumnValues constants;
    alignas(kLineBytes) ColumnValues negated[2 * kMaxBlocks];
    fill(constants, -1);
    FieldCursor fine = span.fine;
    multiply_field(span, Field::kZeros, fine, span.groups, constants, negated);
    const bool adds = static_cast<bool>(span.layout.format.offsets);
    for (int group = 0; group < span.groups; ++group) {
      SAPWOOD_UNROLL
      for (int column = 0; column < kPanelColumns; column += kLanes) {
        float* offset = offsets[group] + column;
        store(offset, fma(load(negated[group] + column), load(scales[group] + column),
                          adds ? load(offset) : Floats{}));
      }
    }
  }
};

SAPWOOD_END_KERNELS
