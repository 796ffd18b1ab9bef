// AVX-512 BF16: one instruction multiplies both halves of each word and adds them in float32.
#pragma once

#include "backend/cpu/kernels/blocks.h"

SAPWOOD_BEGIN_KERNELS

// Rounds in hardware, which differs only in flushing denormals, as the product does anyway.
struct NativePairBlocks : PairBlocks {
  static void write(Word* words, Floats low, Floats high, int /*spacing*/ = 1) {
    using Halves = uint16_t __attribute__((vector_size(64)));
    const auto halves = Halves(_mm512_cvtne2ps_pbh(high, low));
    store(words, __builtin_shufflevector(halves, halves, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21,
                                         6, 22, 7, 23, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29,
                                         14, 30, 15, 31));
  }
};

struct PairArithmetic {
  using Stored = NativePairBlocks;
  using Input = NativePairBlocks;
  static constexpr int kSteps = 1;

  static Floats operand(const Word* words, int /*step*/, int /*spacing*/) { return load(words); }
  static Floats multiply_add(Floats input, Floats stored, Floats sums) {
    return _mm512_dpbf16_ps(sums, __m512bh(input), __m512bh(stored));
  }
};

SAPWOOD_END_KERNELS
