// Reading the codes of a quantized panel: one quad of each of a vector's columns at a time.
#pragma once

#include <bit>

#include "backend/cpu/code_layout.h"
#include "backend/cpu/kernels/vector.h"

SAPWOOD_BEGIN_KERNELS

#if SAPWOOD_ISA_LANES == 16

inline Words repeat_table(const uint8_t* table) {
  return Words(_mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(table)));
}
inline Words look_up_bytes(Words table, Words indices) {
  return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}
// Only the last four bits of an index count.
inline Floats look_up_floats(const float* table, Words indices) {
  return _mm512_maskz_permutexvar_ps(0xffff, __m512i(indices), load(table));
}

#else

inline Words repeat_table(const uint8_t* table) {
  return Words(_mm256_broadcastsi128_si256(load<__m128i>(table)));
}
inline Words look_up_bytes(Words table, Words indices) {
  return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}
inline Floats look_up_floats(const float* table, Words indices) {
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load(table), __m256i(indices)),
                          _mm256_permutevar8x32_ps(load(table + 8), __m256i(indices)),
                          Floats(indices << 28));
}

#endif

template <int kBits>
[[gnu::always_inline]] inline Words read_plane(const Word* plane, int quad) {
  const auto words = load<Words>(plane + quad % kBits * kPanelColumns);
  return words >> (quad / kBits * kBits) & 0x01010101 * ((1U << kBits) - 1);
}

// Each kind of code gives quads of bytes with up to `kValueBits` bits, and the value of one byte.
template <int kBits>
class PlainCodes {
 public:
  static constexpr int kBlockWords = kBits * kPanelColumns;
  static constexpr int kValueBits = kBits;

  explicit PlainCodes(const CodeLayout& layout) : zero_(layout.zero) {}

  [[gnu::always_inline]] Words quad(const Word* block, int quad) const {
    constexpr int kLow = std::bit_floor<unsigned>(kBits);
    Words codes = read_plane<kLow>(block, quad);
    if constexpr (kBits > kLow) {
      codes |= read_plane<kBits - kLow>(block + kLow * kPanelColumns, quad) << kLow;
    }
    return codes;
  }

  [[gnu::always_inline]] Floats value(Words quad, int byte) const {
    return __builtin_convertvector(Integers(quad >> 8 * byte & 255) - zero_, Floats);
  }

 private:
  int zero_;
};

template <int kTableBits>
class TableCodes : public PlainCodes<4> {
 public:
  static constexpr int kValueBits = kTableBits;

  explicit TableCodes(const CodeLayout& layout)
      : PlainCodes(layout), table_(repeat_table(layout.byte_table.data())) {}

  [[gnu::always_inline]] Words quad(const Word* block, int quad) const {
    return look_up_bytes(table_, read_plane<4>(block, quad));
  }

 private:
  Words table_;
};

class FloatTableCodes : public PlainCodes<4> {
 public:
  explicit FloatTableCodes(const CodeLayout& layout)
      : PlainCodes(layout), table_(layout.float_table) {}

  [[gnu::always_inline]] Floats value(Words quad, int byte) const {
    return look_up_floats(table_.data(), quad >> 8 * byte);
  }

 private:
  std::array<float, 16> table_;
};

struct E4M3Codes : PlainCodes<8> {
  explicit E4M3Codes(const CodeLayout& layout) : PlainCodes(layout) {}

  // Subnormal codes stay subnormal, which some processors take slowly, but few weights are so
  // small.
  [[gnu::always_inline]] Floats value(Words quad, int byte) const {
    return Floats(Words(Integers(quad << (24 - 8 * byte)) >> 4) & 0x87f00000);
  }
};

// Calls `Kernel::run<Codes>` for the codes of a layout that has integers.
template <class Kernel, class... Arguments>
void run_on_integers(Coding coding, const Arguments&... arguments) {
  switch (coding) {
    case Coding::kBits2:
      return Kernel::template run<PlainCodes<2>>(arguments...);
    case Coding::kBits3:
      return Kernel::template run<PlainCodes<3>>(arguments...);
    case Coding::kBits4:
      return Kernel::template run<PlainCodes<4>>(arguments...);
    case Coding::kBits5:
      return Kernel::template run<PlainCodes<5>>(arguments...);
    case Coding::kBits6:
      return Kernel::template run<PlainCodes<6>>(arguments...);
    case Coding::kBits8:
      return Kernel::template run<PlainCodes<8>>(arguments...);
    case Coding::kSmallTable:
      return Kernel::template run<TableCodes<7>>(arguments...);
    case Coding::kByteTable:
      return Kernel::template run<TableCodes<8>>(arguments...);
    default:
      SAPWOOD_UNREACHABLE();
  }
}

// The same for any layout.
template <class Kernel, class... Arguments>
void run_on_codes(Coding coding, const Arguments&... arguments) {
  if (coding == Coding::kE4M3) {
    Kernel::template run<E4M3Codes>(arguments...);
  } else if (coding == Coding::kFloatTable) {
    Kernel::template run<FloatTableCodes>(arguments...);
  } else {
    run_on_integers<Kernel>(coding, arguments...);
  }
}

SAPWOOD_END_KERNELS
