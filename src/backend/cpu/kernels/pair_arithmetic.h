// AVX-512 BF16: one instruction multiplies both halves of each word and adds them in float32.
#pragma once

#include "backend/cpu/kernels/blocks.h"

SAPWOOD_BEGIN_KERNELS

struct PairArithmetic {
  using Stored = PairBlocks;
  using Input = PairBlocks;
  static constexpr int kSteps = 1;

  static Floats operand(const Word* words, int /*step*/, int /*spacing*/) { return load(words); }
  static Floats multiply_add(Floats input, Floats stored, Floats sums) {
    return _mm512_dpbf16_ps(sums, __m512bh(input), __m512bh(stored));
  }
};

SAPWOOD_END_KERNELS
