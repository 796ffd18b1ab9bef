// Reading and writing blocks of 32 values. A vector covers part of the low or the high half.
#pragma once

#include "backend/cpu/kernels/vector.h"

SAPWOOD_BEGIN_KERNELS

// `spacing` is the distance from one word of a block to the next: 1 in a row, 32 in a panel.
struct FloatBlocks {
  static constexpr int kWords = kBlock;

  static Floats read(const Word* words, int half, int spacing = 1) {
    return load(words + half * kHalfBlock * spacing);
  }
  static void write(Word* words, Floats low, Floats high, int spacing = 1) {
    store(words, low);
    store(words + kHalfBlock * spacing, high);
  }
};

struct PairBlocks {
  static constexpr int kWords = kHalfBlock;

  static Floats read(const Word* words, int half, int /*spacing*/ = 1) {
    const auto pairs = load<Words>(words);
    return Floats(half == 0 ? pairs << 16 : pairs & 0xffff0000);
  }
  static void write(Word* words, Floats low, Floats high, int /*spacing*/ = 1) {
    store(words, rounded(low) >> 16 | (rounded(high) & 0xffff0000));
  }

  // As float_to_bf16, in the high 16 bits.
  static Words rounded(Floats values) {
    const auto bits = Words(values);
    const Words nearest = bits + 0x7fff + (bits >> 16 & 1);
    return Integers(bits & 0x7fffffff) > 0x7f800000 ? 0x7fc00000 + Words{} : nearest;
  }
};

// Packs `values * factor * scales`, zero-padded, with blocks `block_stride` words apart. There may
// be no scales.
template <class Blocks>
void pack_row(const float* values, int count, float factor, const float* scales, Word* packed,
              int64_t block_stride = Blocks::kWords) {
  for (int start = 0; start < count; start += kBlock, packed += block_stride) {
    for (int lane = 0; lane < kHalfBlock; lane += kLanes) {
      Floats halves[2];
      SAPWOOD_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int index = start + half * kHalfBlock + lane;
        halves[half] = load_first(values + index, count - index) * factor;
        if (scales != nullptr) {
          halves[half] *= load_first(scales + index, count - index);
        }
      }
      Blocks::write(packed + lane, halves[0], halves[1]);
    }
  }
}

SAPWOOD_END_KERNELS
