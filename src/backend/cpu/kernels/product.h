// A linear op's work on one thread.
//
// The task's panels are taken a chunk of blocks at a time, so that a chunk of weights and the
// matching part of the input stay in the second-level cache while all tiles pass over them. The
// tiles share the work of fetching the next chunk, so a few rows run at the speed of memory, many
// at the speed of arithmetic, and those in between overlap the two.
#pragma once

#include <algorithm>
#include <bit>

#include "backend/cpu/kernels/rows.h"
#include "backend/cpu/kernels/tile.h"

SAPWOOD_BEGIN_KERNELS

constexpr int kChunkBytes = 64 << 10;
constexpr int kStreamAheadBytes = 4 << 10;  // when a single tile reads each weight once

template <class Unit>
void pack_input(const Norm& norm, const float* input, int count, const PackedRows& packed,
                int row) {
  const float factor = norm ? inverse_rms(input, count, norm.epsilon) : 1;
  pack_row<typename Unit::Input>(input, count, factor, norm.scale, packed.row(row),
                                 packed.block_stride());
}

inline Floats activate(Gate gate, Floats x) {
  return x * sigmoid(gate == Gate::kSilu ? x : gelu_logit(x));
}

// Applies bias, gate and residual sum. `sums` is [panel][kMaxRows][32].
inline void write_outputs(const ProductTask& task, const float* sums) {
  const int shift = std::countr_zero<unsigned>(panel_outputs(task.gate));
  for (int row = 0; row < task.output.rows; ++row) {
    auto* output = task.output.row<float>(row);
    for (int column = 0; column < task.output.columns; column += kLanes) {
      const int left = task.output.columns - column;
      const int panel = column >> shift;
      const float* source =
          sums + (panel * ProductTask::kMaxRows + row) * kPanelColumns + column - (panel << shift);
      Floats values = load(source);
      if (task.bias != nullptr) {
        values += load_first(task.bias + column, left);
      }
      if (task.gate != Gate::kNone) {
        values = activate(task.gate, values) * load(source + kPanelColumns / 2);
      }
      if (task.accumulate) {
        values += load_first(output + column, left);
      }
      store_first(output + column, values, left);
    }
  }
}

// Passes all tiles over one chunk, and fetches as many bytes from `next` on.
template <class Unit>
void multiply_chunk(const ProductTask& task, const Word* chunk, const Word* next, int first_block,
                    int blocks, float* sums) {
  constexpr int kBlockLines = Unit::Stored::kWords * kPanelColumns * sizeof(Word) / kLineBytes;
  const PackedRows& input = task.input;
  const int tiles = ceil_div(task.output.rows, input.tile_rows);
  const auto* ahead = tiles > 1 ? reinterpret_cast<const std::byte*>(next)
                                : reinterpret_cast<const std::byte*>(chunk) + kStreamAheadBytes;
  for (int tile = 0; tile < tiles; ++tile) {
    const int row = tile * input.tile_rows;
    const int ahead_lines = kBlockLines * (tile + 1) / tiles - kBlockLines * tile / tiles;
    Unit::multiply({.input = input.row(row) + first_block * input.block_stride(),
                    .input_block_stride = input.block_stride(),
                    .rows = std::min(input.tile_rows, task.output.rows - row),
                    .panel = chunk,
                    .blocks = blocks,
                    .sums = sums + row * kPanelColumns,
                    .sums_stride = kPanelColumns,
                    .continues = first_block > 0,
                    .ahead = ahead,
                    .ahead_lines = ahead_lines});
    ahead += ahead_lines * blocks * kLineBytes;
  }
}

template <class Unit>
void multiply(const ProductTask& task, std::byte* scratch) {
  constexpr int64_t kBlockWords = Unit::Stored::kWords * kPanelColumns;
  constexpr int kChunkBlocks = kChunkBytes / (kBlockWords * sizeof(Word));
  [[maybe_unused]] const typename Unit::Session session;
  auto* sums = reinterpret_cast<float*>(scratch);
  const int blocks = task.input.blocks;
  const int chunk_blocks = ceil_div(blocks, ceil_div(blocks, kChunkBlocks));
  const int64_t panel_words = blocks * kBlockWords;

  for (int first = 0; first < blocks; first += chunk_blocks) {
    const int count = std::min(chunk_blocks, blocks - first);
    for (int panel = 0; panel < task.panel_count; ++panel) {
      const Word* chunk = task.panels + panel * panel_words + first * kBlockWords;
      // After the very last chunk comes the next task, which this thread most likely runs.
      const Word* next = panel + 1 < task.panel_count ? chunk + panel_words
                         : first + count < blocks     ? task.panels + (first + count) * kBlockWords
                                                      : chunk + count * kBlockWords;
      multiply_chunk<Unit>(task, chunk, next, first, count,
                           sums + panel * ProductTask::kMaxRows * kPanelColumns);
    }
  }
  write_outputs(task, sums);
}

SAPWOOD_END_KERNELS
