// Dot products of four unsigned codes and four signed inputs in each lane. They are exact, so every
// instruction set gives the same sums. A file in isa/ defines SAPWOOD_ISA_VNNI if it has them as
// one instruction.
//
// A group's sum begins with `start`, takes up to eight `add`s and ends with `finish`. Both ends are
// given its initial value. Codes have `kBits` bits, and count as `kBias` less than they are.
#pragma once

#include "backend/cpu/kernels/vector.h"

SAPWOOD_BEGIN_KERNELS

#ifdef SAPWOOD_ISA_VNNI

// The width that codes of `bits` are multiplied as.
constexpr int dot_bits(int /*bits*/) {
  return 8;
}

template <int kBits>
struct ByteDots {
  static constexpr int kBias = 0;

  static Integers start(int initial) { return initial + Integers{}; }
  static Integers finish(Integers sums, int /*initial*/) { return sums; }

  // In assembly, because g++ 12 copies the sums to and fro around the intrinsic.
  static Integers add(Integers sums, Words codes, Words inputs) {
#if SAPWOOD_ISA_LANES == 16
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(inputs));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(inputs));
#endif
    return sums;
  }
};

#else

using Shorts = int16_t __attribute__((vector_size(kLanes * 4)));

#if SAPWOOD_ISA_LANES == 16

inline Shorts byte_pairs(Words codes, Words inputs) {
  return Shorts(_mm512_maddubs_epi16(__m512i(codes), __m512i(inputs)));
}
inline Shorts signed_byte_pairs(Words codes, Words inputs) {
  const __mmask64 negative = _mm512_movepi8_mask(__m512i(codes));
  return byte_pairs(
      Words(_mm512_abs_epi8(__m512i(codes))),
      Words(_mm512_mask_sub_epi8(__m512i(inputs), negative, __m512i{}, __m512i(inputs))));
}
inline Integers add_pairs(Shorts pairs) {
  return Integers(_mm512_madd_epi16(__m512i(pairs), _mm512_set1_epi16(1)));
}

#else

inline Shorts byte_pairs(Words codes, Words inputs) {
  return Shorts(_mm256_maddubs_epi16(__m256i(codes), __m256i(inputs)));
}
inline Shorts signed_byte_pairs(Words codes, Words inputs) {
  return byte_pairs(Words(_mm256_abs_epi8(__m256i(codes))),
                    Words(_mm256_sign_epi8(__m256i(inputs), __m256i(codes))));
}
inline Integers add_pairs(Shorts pairs) {
  return Integers(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1)));
}

#endif

constexpr int dot_bits(int bits) {
  return bits <= 4 ? 4 : std::max(bits, 7);
}

// Pairs of products are added in 16 bits. That holds a whole group of 4-bit codes, one pair of
// 7-bit codes, and one pair of bytes only once their signs have moved to the inputs.
template <int kBits>
struct ByteDots {
  static constexpr int kBias = kBits == 8 ? 128 : 0;

  static Integers start(int /*initial*/) { return Integers{}; }
  static Integers finish(Integers sums, int initial) {
    return (kBits == 4 ? add_pairs(Shorts(sums)) : sums) + initial;
  }

  static Integers add(Integers sums, Words codes, Words inputs) {
    if constexpr (kBits == 4) {
      sums = Integers(Shorts(sums) + byte_pairs(codes, inputs));
    } else {
      sums += add_pairs(kBits == 8 ? signed_byte_pairs(codes ^ 0x80808080, inputs)
                                   : byte_pairs(codes, inputs));
    }
    asm("" : "+v"(sums));  // or g++ postpones all additions, and runs out of registers
    return sums;
  }
};

#endif

SAPWOOD_END_KERNELS
