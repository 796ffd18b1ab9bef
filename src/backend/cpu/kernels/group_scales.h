// Turning the fields of a quantized panel into one float32 scale and offset for each group, so that
// products need to know nothing else about a format.
#pragma once

#include "backend/cpu/code_layout.h"
#include "backend/cpu/kernels/vector.h"

SAPWOOD_BEGIN_KERNELS

#if SAPWOOD_ISA_LANES == 16

inline Integers load_bytes(const uint8_t* source) {
  return Integers(_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(source)));
}
inline Floats load_float16(const uint8_t* source) {
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(source));
}
inline Floats load_bfloat16(const uint8_t* source) {
  return Floats(Words(_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(source))) << 16);
}

#else

inline Integers load_bytes(const uint8_t* source) {
  return Integers(_mm256_cvtepi8_epi32(_mm_loadu_si64(source)));
}
inline Floats load_float16(const uint8_t* source) {
  return _mm256_cvtph_ps(load<__m128i>(source));
}
inline Floats load_bfloat16(const uint8_t* source) {
  return Floats(Words(_mm256_cvtepu16_epi32(load<__m128i>(source))) << 16);
}

#endif

// kU4 stands for all nibbles, and kI8 for all wider integers.
template <Element kElement>
[[gnu::always_inline]] inline Floats read_elements(const uint8_t* field, unsigned row, int column) {
  const int64_t index = int64_t{row} * kPanelColumns + column;
  if constexpr (kElement == Element::kU4) {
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

template <Element kElement>
void widen_rows(const uint8_t* field, int first, int count, ColumnValues* out) {
  for (int row = 0; row < count; ++row) {
    SAPWOOD_UNROLL
    for (int column = 0; column < kPanelColumns; column += kLanes) {
      store(out[row] + column, read_elements<kElement>(field, first + row, column));
    }
  }
}

inline void widen_field(Element element, const uint8_t* field, int first, int count,
                        ColumnValues* out) {
  switch (element) {
    case Element::kNone:
      return;
    case Element::kE4M3:
      return widen_rows<Element::kE4M3>(field, first, count, out);
    case Element::kE8M0:
      return widen_rows<Element::kE8M0>(field, first, count, out);
    case Element::kF16:
      return widen_rows<Element::kF16>(field, first, count, out);
    case Element::kBF16:
      return widen_rows<Element::kBF16>(field, first, count, out);
    case Element::kF32:
      return widen_rows<Element::kF32>(field, first, count, out);
    default:
      return element_bits(element) <= 4 ? widen_rows<Element::kU4>(field, first, count, out)
                                        : widen_rows<Element::kI8>(field, first, count, out);
  }
}

// For a chunk of a panel's blocks. A weight is (byte - layout.zero) * scale + offset.
class alignas(kLineBytes) GroupScales {
 public:
  static constexpr int kMaxBlocks = 16;

  void read(const CodeLayout& layout, const Word* panel, int first_block, int blocks) {
    const WeightFormat& format = layout.format;
    const int first = first_block * layout.block_groups;
    const int count = blocks * layout.block_groups;
    const auto* bytes = reinterpret_cast<const uint8_t*>(panel);
    const Level fine(first, count, layout.scale_groups);
    const Level coarse(first, count, layout.super_groups);
    // Most small blocks with a single level need no more than widening.
    const bool is_plain = format.scales && layout.scale_groups == 1 && layout.step == 1 &&
                          !format.super_scales && !format.zeros;
    fine.widen(format.scales, bytes + layout.start_of(Field::kScales),
               is_plain ? scales : own_scales_);
    fine.widen(format.offsets, bytes + layout.start_of(Field::kOffsets),
               is_plain ? offsets : own_offsets_);
    if (!is_plain) {
      fine.widen(format.zeros, bytes + layout.start_of(Field::kZeros), zeros_);
      coarse.widen(format.super_scales, bytes + layout.start_of(Field::kSuperScales),
                   super_scales_);
      coarse.widen(format.super_offsets, bytes + layout.start_of(Field::kSuperOffsets),
                   super_offsets_);
      combine(layout, fine, coarse, count);
    }
  }

  ColumnValues scales[2 * kMaxBlocks];
  ColumnValues offsets[2 * kMaxBlocks];  // only if the layout has any

 private:
  // Walks through the elements of a field as groups go by.
  struct Level {
    Level(int first_group, int groups, int period)
        : period(period),
          first(first_group / period),
          count((first_group + groups - 1) / period - first + 1),
          left(period - first_group % period) {}

    void widen(const Grid& grid, const uint8_t* field, ColumnValues* out) const {
      widen_field(grid.element, field, first, count, out);
    }
    void advance() {
      if (--left == 0) {
        left = period;
        ++index;
      }
    }

    int period;
    int first;
    int count;
    int left;
    int index = 0;
  };

  void combine(const CodeLayout& layout, Level fine, Level coarse, int groups) {
    const WeightFormat format = layout.format;
    const Floats step = splat(layout.step);
    for (int group = 0; group < groups; ++group, fine.advance(), coarse.advance()) {
      SAPWOOD_UNROLL
      for (int column = 0; column < kPanelColumns; column += kLanes) {
        Floats scale = format.scales ? step * load(own_scales_[fine.index] + column) : step;
        if (format.super_scales) {
          scale *= load(super_scales_[coarse.index] + column);
        }
        store(scales[group] + column, scale);
        if (format.offsets || format.zeros) {
          Floats offset = format.offsets ? load(own_offsets_[fine.index] + column) : Floats{};
          if (format.super_offsets) {
            offset *= load(super_offsets_[coarse.index] + column);
          }
          if (format.zeros) {
            offset = fma(-load(zeros_[fine.index] + column), scale, offset);
          }
          store(offsets[group] + column, offset);
        }
      }
    }
  }

  ColumnValues own_scales_[2 * kMaxBlocks];
  ColumnValues own_offsets_[2 * kMaxBlocks];
  ColumnValues zeros_[2 * kMaxBlocks];
  ColumnValues super_scales_[2 * kMaxBlocks];
  ColumnValues super_offsets_[2 * kMaxBlocks];
};

SAPWOOD_END_KERNELS
