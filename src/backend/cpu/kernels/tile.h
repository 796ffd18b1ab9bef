// The innermost product: a tile of packed rows times one panel, with the sums held in registers.
//
// Each sum adds its terms one after another, whatever the tile's height and however the blocks are
// divided among calls. A row's result therefore does not depend on the rest of its batch.
#pragma once

#include "backend/cpu/kernels/blocks.h"

SAPWOOD_BEGIN_KERNELS

struct Tile {
  const Word* input = nullptr;
  int64_t input_block_stride = 0;
  int rows = 0;
  const Word* panel = nullptr;
  int blocks = 0;
  float* sums = nullptr;  // [rows, 32]
  int sums_stride = 0;
  bool continues = false;  // from the sums that are there, and not from zero

  // Fetched along the way, `ahead_lines` for each block, so that memory and arithmetic overlap.
  const std::byte* ahead = nullptr;
  int ahead_lines = 0;
};

// An arithmetic names the blocks of both operands and multiplies them, in one or two steps for
// each of a block's first 16 words. This one is float32, whatever is stored.
template <class StoredBlocks>
struct FloatArithmetic {
  using Stored = StoredBlocks;
  using Input = FloatBlocks;
  static constexpr int kSteps = 2;

  static Floats operand(const Word* words, int step, int spacing) {
    return Stored::read(words, step, spacing);
  }
  static Floats multiply_add(Floats input, Floats stored, Floats sums) {
    return fma(input, stored, sums);
  }
};

template <class Arithmetic>
struct VectorUnit : Arithmetic {
  static constexpr int kTileRows = kLanes == 16 ? 12 : 6;  // two sums each: 3/4 of the registers
  static constexpr int kTileRowMultiple = 1;

  // Lives for as long as a thread multiplies tiles.
  struct Session {};

  template <int kRows = kTileRows>
  static void multiply(const Tile& tile) {
    if constexpr (kRows > 1) {
      if (tile.rows < kRows) {
        return multiply<kRows - 1>(tile);
      }
    }
    constexpr int kVectors = kRows <= kTileRows / 3 ? kPanelColumns / kLanes : 2;
    for (int column = 0; column < kPanelColumns; column += kVectors * kLanes) {
      multiply_columns<kRows, kVectors>(tile, column);
    }
  }

  template <int kRows, int kVectors>
  [[gnu::noinline]] static void multiply_columns(const Tile& tile, int column) {
    Floats sums[kRows * kVectors];
    SAPWOOD_UNROLL
    for (int index = 0; index < kRows * kVectors; ++index) {
      sums[index] = tile.continues ? load(sum_at<kVectors>(tile, column, index)) : Floats{};
    }
    const Word* input = tile.input;
    const Word* panel = tile.panel + column;
    const std::byte* ahead = tile.ahead;
    const int ahead_lines = column == 0 ? tile.ahead_lines : 0;
    for (int block = 0; block < tile.blocks; ++block) {
      for (int word = 0; word < kHalfBlock; ++word) {
        for (int line = word; line < ahead_lines; line += kHalfBlock, ahead += kLineBytes) {
          prefetch(ahead);
        }
        add_word<kRows, kVectors>(input + word, panel + word * kPanelColumns, sums);
      }
      input += tile.input_block_stride;
      panel += Arithmetic::Stored::kWords * kPanelColumns;
    }
    SAPWOOD_UNROLL
    for (int index = 0; index < kRows * kVectors; ++index) {
      store(sum_at<kVectors>(tile, column, index), sums[index]);
    }
  }

  template <int kVectors>
  static float* sum_at(const Tile& tile, int column, int index) {
    return tile.sums + index / kVectors * tile.sums_stride + column + index % kVectors * kLanes;
  }

  template <int kRows, int kVectors>
  [[gnu::always_inline]] static void add_word(const Word* input, const Word* panel, Floats* sums) {
    SAPWOOD_UNROLL
    for (int step = 0; step < Arithmetic::kSteps; ++step) {
      Floats stored[kVectors];
      SAPWOOD_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        stored[vector] = Arithmetic::operand(panel + vector * kLanes, step, kPanelColumns);
      }
      SAPWOOD_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const auto factor =
            Floats(input[row * Arithmetic::Input::kWords + step * kHalfBlock] + Words{});
        SAPWOOD_UNROLL
        for (int vector = 0; vector < kVectors; ++vector) {
          Floats& sum = sums[row * kVectors + vector];
          sum = Arithmetic::multiply_add(factor, stored[vector], sum);
        }
      }
    }
  }
};

template <class Unit>
constexpr Tiling kTilingOf = {Unit::Input::kWords, Unit::kTileRows, Unit::kTileRowMultiple};

SAPWOOD_END_KERNELS
