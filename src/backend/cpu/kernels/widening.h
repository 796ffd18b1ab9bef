// Quantized weights widened to what a unit multiplies, so that inputs keep their precision.
//
// A chunk is widened once for all tiles. A single row takes the same values straight from
// registers, in the same order, and so gets the same bits. A few rows go as fast as codes can be
// widened, and many as fast as a dense product.
#pragma once

#include "backend/cpu/kernels/input_scales.h"

SAPWOOD_BEGIN_KERNELS

template <class Unit>
class Widening {
 public:
  using Session = typename Unit::Session;
  static constexpr int kChunkBlocks = GroupScales::kMaxBlocks * kHalfBlock / Unit::Stored::kWords;

  static void pack_input(const CodeLayout& layout, const Norm& norm, const float* input,
                         const PackedRows& packed, int row) {
    const InputRow values(layout, norm, input);
    Word* words = packed.row(row);
    for (int start = 0; start < layout.inputs; start += kBlock, words += packed.block_stride()) {
      for (int lane = 0; lane < kHalfBlock; lane += kLanes) {
        Unit::Input::write(words + lane, values.at(start + lane),
                           values.at(start + kHalfBlock + lane));
      }
    }
  }

  static void multiply(const Chunk& chunk) {
    const CodeLayout& layout = chunk.layout;
    if constexpr (Unit::kTileRowMultiple == 1) {
      if (chunk.task.output.rows == 1 && !layout.has_integers() && !layout.is_transposed()) {
        return layout.coding == Coding::kE4M3 ? multiply_row<E4M3Codes>(chunk)
                                              : multiply_row<FloatTableCodes>(chunk);
      }
    }
    alignas(kLineBytes) Word panel[kChunkBlocks * kBlockWords];
    widen(chunk, panel);
    for (int tile = 0; tile < chunk.tiles; ++tile) {
      Unit::multiply(chunk.tile_of_copy(tile, panel));
    }
  }

  template <class Codes>
  static void run(const Chunk& chunk, Word* panel) {
    const Codes codes(chunk.layout);
    Fetcher fetcher = chunk.fetcher_while_copying();
    for (int block = 0; block < chunk.blocks; ++block) {
      fetcher.fetch_block();
      for (int column = 0; column < kPanelColumns; column += kLanes) {
        const Factors factors(chunk, block, column);
        const Word* source = chunk.codes + block * Codes::kBlockWords + column;
        SAPWOOD_UNROLL
        for (int word = 0; word < kHalfBlock; ++word) {
          widen_word(codes, source, word, factors,
                     panel + block * kBlockWords + word * kPanelColumns + column, kPanelColumns);
        }
      }
    }
  }

 private:
  using Stored = typename Unit::Stored;
  static constexpr int kVectors = kPanelColumns / kLanes;
  static constexpr int kBlockWords = Stored::kWords * kPanelColumns;

  static void widen(const Chunk& chunk, Word* panel) {
    if (chunk.layout.is_transposed()) {
      run_on_codes<InputScales<Stored>>(chunk.layout.coding, chunk, panel);
    } else {
      run_on_codes<Widening>(chunk.layout.coding, chunk, panel);
    }
  }

  // Of both halves of a block, for one vector of columns.
  struct Factors {
    Factors() = default;
    [[gnu::always_inline]] Factors(const Chunk& chunk, int block, int column) {
      const int groups = chunk.layout.block_groups;
      SAPWOOD_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int group = block * groups + half * (groups - 1);
        scales[half] = load(chunk.groups.scales[group] + column);
        offsets[half] =
            chunk.layout.has_offsets() ? load(chunk.groups.offsets[group] + column) : Floats{};
      }
    }

    Floats scales[2];
    Floats offsets[2];
  };

  // Writes values `word` and 16 + `word` of a block.
  template <class Codes>
  [[gnu::always_inline]] static void widen_word(const Codes& codes, const Word* block, int word,
                                                const Factors& factors, Word* target, int spacing) {
    const Floats low = codes.value(codes.quad(block, word / 4), word % 4);
    const Floats high = codes.value(codes.quad(block, kQuads / 2 + word / 4), word % 4);
    Stored::write(target, fma(low, factors.scales[0], factors.offsets[0]),
                  fma(high, factors.scales[1], factors.offsets[1]), spacing);
  }

  template <class Codes>
  static void multiply_row(const Chunk& chunk) {
    const Tile tile = chunk.tile(0);
    const Codes codes(chunk.layout);
    Floats sums[kVectors];
    SAPWOOD_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      sums[vector] = tile.continues ? load(tile.sums + vector * kLanes) : Floats{};
    }
    for (int block = 0; block < tile.blocks; ++block) {
      add_block(codes, chunk, block, tile.input + block * tile.input_block_stride, sums);
    }
    SAPWOOD_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      store(tile.sums + vector * kLanes, sums[vector]);
    }
  }

  template <class Codes>
  [[gnu::always_inline]] static void add_block(const Codes& codes, const Chunk& chunk, int block,
                                               const Word* input, Floats* sums) {
    Factors factors[kVectors];
    SAPWOOD_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      factors[vector] = Factors(chunk, block, vector * kLanes);
    }
    const Word* source = chunk.codes + block * Codes::kBlockWords;
    SAPWOOD_UNROLL
    for (int word = 0; word < kHalfBlock; ++word) {
      constexpr int kLines = Codes::kBlockWords * sizeof(Word) / kLineBytes;
      if (word * kLines % kHalfBlock == 0) {
        prefetch(chunk.ahead + (block * kLines + word * kLines / kHalfBlock) * kLineBytes);
      }
      SAPWOOD_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        Word widened[2 * kHalfBlock];  // which the compiler keeps in registers
        widen_word(codes, source + vector * kLanes, word, factors[vector], widened, 1);
        SAPWOOD_UNROLL
        for (int step = 0; step < Unit::kSteps; ++step) {
          const auto factor = Floats(input[word + step * kHalfBlock] + Words{});
          sums[vector] = Unit::multiply_add(factor, Unit::operand(widened, step, 1), sums[vector]);
        }
      }
    }
  }
};

template <class Unit>
consteval QuantizedKernels widening_kernels(const char* name) {
  return {.name = name,
          .method = "widening",
          .tiling = kTilingOf<Unit>,
          .pack_input = Widening<Unit>::pack_input,
          .multiply = multiply_quantized<Widening<Unit>>};
}

SAPWOOD_END_KERNELS
