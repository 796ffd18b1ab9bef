// Products in 8-bit integers. Inputs are rounded to bytes with a scale for each block of 32.
//
// Each group's dot product is exact, and is added to a float32 sum in the order of the groups, so a
// row's result depends on nothing else in its batch. A single row unpacks codes in registers and
// runs at the speed of memory. More rows share a chunk that is unpacked to bytes once, and spend
// eight multiplications in ten on dot products, or eight in eleven with offsets.
#pragma once

#include <cmath>
#include <type_traits>

#include "backend/cpu/kernels/byte_dots.h"
#include "backend/cpu/kernels/quantized_product.h"

SAPWOOD_BEGIN_KERNELS

struct [[gnu::may_alias]] InputBlock {
  Word quads[kQuads];
  float scale;
  // For each group of the weights:
  int32_t initial[2];  // the sum of its bytes times -zero
  float totals[2];     // the sum of its values, which offsets multiply
};

inline void store_bytes(void* target, Integers values) {
#if SAPWOOD_ISA_LANES == 16
  store(target, _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(values)));
#else
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(values)),
                                         _mm256_extracti128_si256(__m256i(values), 1));
  _mm_storeu_si64(target, _mm_packs_epi16(shorts, shorts));
#endif
}

// A NaN or an infinity among the values makes all of the row's results NaN.
inline void round_block(const InputRow& row, int start, int zero, int groups, InputBlock& block) {
  constexpr int kVectors = kBlock / kLanes;
  Floats values[kVectors];
  Floats top = splat(0x1p-100F);  // so that its inverse is finite
  Floats poison = {};
  SAPWOOD_UNROLL
  for (int vector = 0; vector < kVectors; ++vector) {
    values[vector] = row.at(start + vector * kLanes);
    top = max(top, Floats(Words(values[vector]) & 0x7fffffff));
    poison = fma(values[vector], Floats{}, poison);
  }
  const float largest = largest_lane(top);
  const Floats rounder = splat(0x1.8p23F);
  Floats halves[2] = {poison, {}};
  SAPWOOD_UNROLL
  for (int vector = 0; vector < kVectors; ++vector) {
    const Floats rounded = fma(values[vector], splat(127 / largest), rounder) - rounder;
    store_bytes(block.quads + vector * kLanes / 4, __builtin_convertvector(rounded, Integers));
    halves[2 * vector / kVectors] += rounded;
  }
  const float sums[2] = {sum_of_lanes(groups == 1 ? halves[0] + halves[1] : halves[0]),
                         groups == 1 ? 0 : sum_of_lanes(halves[1])};
  const bool is_finite = std::isfinite(sums[0] + sums[1]);
  block.scale = is_finite ? largest / 127 : std::numeric_limits<float>::quiet_NaN();
  for (int group = 0; group < 2; ++group) {
    block.initial[group] = is_finite ? -zero * static_cast<int>(sums[group]) : 0;
    block.totals[group] = sums[group] * block.scale;
  }
}

template <int kBits>
struct UnpackedCodes : PlainCodes<8> {
  static constexpr int kValueBits = kBits;
  explicit UnpackedCodes(const CodeLayout& layout) : PlainCodes(layout) {}
};

// `kRows` rows times `kVectors` vectors of columns, in blocks of `kGroups` groups.
template <class Codes, int kRows, int kVectors, int kGroups>
class IntegerTile {
 public:
  [[gnu::noinline]] static void multiply(const Chunk& chunk, const Tile& tile, int column) {
    Floats sums[kSums];
    SAPWOOD_UNROLL
    for (int index = 0; index < kSums; ++index) {
      sums[index] = tile.continues ? load(sum_at(tile, column, index)) : Floats{};
    }
    const Codes codes(chunk.layout);
    const bool has_offsets = chunk.layout.has_offsets();
    const GroupScales& groups = chunk.groups;
    const std::byte* ahead = tile.ahead;
    const int ahead_lines = column == 0 && !kStreams ? tile.ahead_lines : 0;
    for (int block = 0; block < tile.blocks; ++block) {
      for (int line = 0; line < ahead_lines; ++line, ahead += kLineBytes) {
        prefetch(ahead);
      }
      const auto* inputs =
          reinterpret_cast<const InputBlock*>(tile.input + block * tile.input_block_stride);
      SAPWOOD_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        add_group(codes, tile.panel + block * Codes::kBlockWords + column, inputs, group, ahead,
                  groups.scales[block * kGroups + group] + column, sums);
      }
      ahead += kStreams ? kBlockLines * kLineBytes : 0;
      if (has_offsets) {
        add_offsets(inputs, groups.offsets + block * kGroups, column, sums);
      }
    }
    SAPWOOD_UNROLL
    for (int index = 0; index < kSums; ++index) {
      store(sum_at(tile, column, index), sums[index]);
    }
  }

 private:
  using Dots = ByteDots<dot_bits(Codes::kValueBits)>;
  static constexpr int kSums = kRows * kVectors;
  // One row that reads the panel itself. It fetches ahead at the pace at which it reads.
  static constexpr bool kStreams =
      kRows == 1 && !std::is_same_v<Codes, UnpackedCodes<Codes::kValueBits>>;
  static constexpr int kBlockLines = Codes::kBlockWords * sizeof(Word) / kLineBytes;
  // A few sums would wait for their own last terms, so each is taken in two parts.
  static constexpr int kParts = kSums <= 4 && kLanes == 16 ? 2 : 1;

  static float* sum_at(const Tile& tile, int column, int index) {
    return tile.sums + index / kVectors * kPanelColumns + column + index % kVectors * kLanes;
  }

  [[gnu::always_inline]] static void add_group(const Codes& codes, const Word* block,
                                               const InputBlock* inputs, int group,
                                               const std::byte* ahead, const float* scales,
                                               Floats* sums) {
    Integers dots[kParts][kSums] = {};
    SAPWOOD_UNROLL
    for (int index = 0; index < kSums; ++index) {
      dots[0][index] = Dots::start(inputs[index / kVectors].initial[group]);
    }
    SAPWOOD_UNROLL
    for (int step = 0; step < kQuads / kGroups; ++step) {
      const int quad = group * kQuads / kGroups + step;
      if constexpr (kStreams) {
        SAPWOOD_UNROLL
        for (int line = kBlockLines * quad / kQuads; line < kBlockLines * (quad + 1) / kQuads;
             ++line) {
          prefetch(ahead + line * kLineBytes);
        }
      }
      Words weights[kVectors];
      SAPWOOD_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        weights[vector] = codes.quad(block + vector * kLanes, quad);
      }
      SAPWOOD_UNROLL
      for (int index = 0; index < kSums; ++index) {
        Integers& dot = dots[step % kParts][index];
        dot = Dots::add(dot, weights[index % kVectors],
                        inputs[index / kVectors].quads[quad] + Words{});
      }
    }
    SAPWOOD_UNROLL
    for (int index = 0; index < kSums; ++index) {
      const InputBlock& input = inputs[index / kVectors];
      const Integers dot = Dots::finish(dots[0][index], input.initial[group]) +
                           (kParts == 2 ? Dots::finish(dots[kParts - 1][index], 0) : Integers{});
      sums[index] = fma(__builtin_convertvector(dot, Floats),
                        load(scales + index % kVectors * kLanes) * input.scale, sums[index]);
    }
  }

  [[gnu::always_inline]] static void add_offsets(const InputBlock* inputs,
                                                 const ColumnValues* offsets, int column,
                                                 Floats* sums) {
    SAPWOOD_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      SAPWOOD_UNROLL
      for (int index = 0; index < kSums; ++index) {
        sums[index] = fma(load(offsets[group] + column + index % kVectors * kLanes),
                          splat(inputs[index / kVectors].totals[group]), sums[index]);
      }
    }
  }
};

class IntegerProduct {
 public:
  struct Session {};
  static constexpr int kChunkBlocks = GroupScales::kMaxBlocks;
  static constexpr int kTileRows = kLanes == 16 ? 6 : 4;

  static void pack_input(const CodeLayout& layout, const Norm& norm, const float* input,
                         const PackedRows& packed, int row) {
    const InputRow values(layout, norm, input);
    const bool has_bytes = layout.coding == Coding::kBits8 || layout.coding == Coding::kByteTable;
    const int zero = layout.zero - (has_bytes ? ByteDots<8>::kBias : 0);
    Word* words = packed.row(row);
    for (int start = 0; start < layout.inputs; start += kBlock, words += packed.block_stride()) {
      round_block(values, start, zero, layout.block_groups, *reinterpret_cast<InputBlock*>(words));
    }
  }

  static void multiply(const Chunk& chunk) {
    run_on_integers<IntegerProduct>(chunk.layout.coding, chunk);
  }

  template <class Codes>
  static void run(const Chunk& chunk) {
    using Unpacked = UnpackedCodes<dot_bits(Codes::kValueBits)>;
    if (chunk.task.output.rows == 1) {
      return multiply_tile<Codes, 1>(chunk, chunk.tile(0));
    }
    alignas(kLineBytes) Word bytes[kChunkBlocks * Unpacked::kBlockWords];
    constexpr bool kUnpacks = Codes::kBlockWords < Unpacked::kBlockWords;
    if constexpr (kUnpacks) {
      unpack<Codes>(chunk, bytes);
    }
    for (int tile = 0; tile < chunk.tiles; ++tile) {
      multiply_tile<Unpacked, kTileRows>(
          chunk, kUnpacks ? chunk.tile_of_copy(tile, bytes) : chunk.tile(tile));
    }
  }

 private:
  template <class Codes>
  static void unpack(const Chunk& chunk, Word* bytes) {
    const Codes codes(chunk.layout);
    const Word* source = chunk.codes;
    Fetcher fetcher = chunk.fetcher_while_copying();
    for (int left = chunk.blocks; left > 0; --left, source += Codes::kBlockWords) {
      fetcher.fetch_block();
      for (int column = 0; column < kPanelColumns; column += kLanes) {
        SAPWOOD_UNROLL
        for (int quad = 0; quad < kQuads; ++quad) {
          store(bytes + quad * kPanelColumns + column, codes.quad(source + column, quad));
        }
      }
      bytes += kQuads * kPanelColumns;
    }
  }

  template <class Codes, int kRows>
  static void multiply_tile(const Chunk& chunk, const Tile& tile) {
    if constexpr (kRows > 1) {
      if (tile.rows < kRows) {
        return multiply_tile<Codes, kRows - 1>(chunk, tile);
      }
    }
    constexpr int kVectors = kRows == 1 ? kPanelColumns / kLanes : 2;
    for (int column = 0; column < kPanelColumns; column += kVectors * kLanes) {
      chunk.layout.block_groups == 1
          ? IntegerTile<Codes, kRows, kVectors, 1>::multiply(chunk, tile, column)
          : IntegerTile<Codes, kRows, kVectors, 2>::multiply(chunk, tile, column);
    }
  }
};

consteval QuantizedKernels integer_kernels(const char* name) {
  return {.name = name,
          .method = "int8 dot products",
          .tiling = {sizeof(InputBlock) / sizeof(Word), IntegerProduct::kTileRows, 1},
          .pack_input = IntegerProduct::pack_input,
          .multiply = multiply_quantized<IntegerProduct>};
}

SAPWOOD_END_KERNELS
