// AMX: a tile is up to four 16 x 16 tile registers of sums, and each block adds to all of them.
//
// Registers 0 to 3 hold sums, 4 and 5 the upper and lower rows of the input, and 6 and 7 the left
// and right columns of the panel. Rows are independent, so those beyond a tile's own do no harm.
#pragma once

#include "backend/cpu/kernels/pair_arithmetic.h"
#include "backend/cpu/kernels/tile.h"

SAPWOOD_BEGIN_KERNELS

struct alignas(64) TileConfiguration {
  uint8_t palette;
  uint8_t reserved[15];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

constexpr TileConfiguration kFullTiles = {
    1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

struct MatrixUnit : PairArithmetic {
  static constexpr int kTileRows = 32;
  static constexpr int kTileRowMultiple = 16;

  struct Session {
    Session() { _tile_loadconfig(&kFullTiles); }
    ~Session() { _tile_release(); }
  };

  static void multiply(const Tile& tile) {
    asm volatile("" ::: "memory");  // g++'s tile intrinsics do not say that they touch memory
    tile.rows > 16 ? multiply_rows<true>(tile) : multiply_rows<false>(tile);
    asm volatile("" ::: "memory");
  }

  template <bool kLowerRows>
  static void multiply_rows(const Tile& tile) {
    constexpr int64_t kPanelRowBytes = kPanelColumns * sizeof(Word);
    const int64_t sums_row_bytes = tile.sums_stride * sizeof(float);
    float* lower_sums = tile.sums + 16 * tile.sums_stride;
    start_sums<kLowerRows>(tile);
    const std::byte* ahead = tile.ahead;
    for (int block = 0; block < tile.blocks; ++block) {
      const Word* input = tile.input + block * tile.input_block_stride;
      const Word* panel = tile.panel + block * kHalfBlock * kPanelColumns;
      _tile_loadd(4, input, kLineBytes);
      _tile_loadd(6, panel, kPanelRowBytes);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(7, panel + 16, kPanelRowBytes);
      _tile_dpbf16ps(1, 4, 7);
      if constexpr (kLowerRows) {
        _tile_loadd(5, input + 16 * kHalfBlock, kLineBytes);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
      }
      for (int line = 0; line < tile.ahead_lines; ++line, ahead += kLineBytes) {
        prefetch(ahead);
      }
    }
    _tile_stored(0, tile.sums, sums_row_bytes);
    _tile_stored(1, tile.sums + 16, sums_row_bytes);
    if constexpr (kLowerRows) {
      _tile_stored(2, lower_sums, sums_row_bytes);
      _tile_stored(3, lower_sums + 16, sums_row_bytes);
    }
  }

  template <bool kLowerRows>
  static void start_sums(const Tile& tile) {
    if (!tile.continues) {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
      return;
    }
    const int64_t row_bytes = tile.sums_stride * sizeof(float);
    _tile_loadd(0, tile.sums, row_bytes);
    _tile_loadd(1, tile.sums + 16, row_bytes);
    if constexpr (kLowerRows) {
      _tile_loadd(2, tile.sums + 16 * tile.sums_stride, row_bytes);
      _tile_loadd(3, tile.sums + 16 * tile.sums_stride + 16, row_bytes);
    }
  }
};

SAPWOOD_END_KERNELS
