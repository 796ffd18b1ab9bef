// What products with quantized weights share: their inputs, and the walk through a task's panels.
//
// A chunk of a panel is small enough to stay in the first-level cache once it is unpacked. Its
// tiles share the work of fetching what follows it, the next panel's scales included.
#pragma once

#include "backend/cpu/kernels/codes.h"
#include "backend/cpu/kernels/group_scales.h"
#include "backend/cpu/kernels/product.h"

SAPWOOD_BEGIN_KERNELS

// A row of inputs after its norm, in the order of the weights' columns and padded with zeros.
class InputRow {
 public:
  InputRow(const CodeLayout& layout, const Norm& norm, const float* values)
      : values_(values),
        scales_(norm.scale),
        order_(layout.input_order.empty() ? nullptr : layout.input_order.data()),
        count_(layout.inputs),
        factor_(norm ? inverse_rms(values, count_, norm.epsilon) : 1) {}

  Floats at(int index) const {
    const Floats values = pick(values_, index) * factor_;
    return scales_ != nullptr ? values * pick(scales_, index) : values;
  }

 private:
  Floats pick(const float* source, int index) const {
    if (order_ == nullptr) {
      return load_first(source + index, count_ - index);
    }
    float picked[kLanes] = {};
    for (int lane = 0; lane < std::min(kLanes, count_ - index); ++lane) {
      picked[lane] = source[order_[index + lane]];
    }
    return load(picked);
  }

  const float* values_;
  const float* scales_;
  const int32_t* order_;
  int count_;
  float factor_;
};

struct Chunk {
  int tiles() const { return ceil_div(task.output.rows, task.input.tile_rows); }

  // `panel` is the chunk's codes, or what they were unpacked to.
  Tile tile(int index, const Word* panel) const {
    const PackedRows& input = task.input;
    const int row = index * input.tile_rows;
    const int first_line = block_lines * index / tiles();
    return {.input = input.data + (index * input.blocks + first_block) * input.block_stride(),
            .input_block_stride = input.block_stride(),
            .rows = std::min(input.tile_rows, task.output.rows - row),
            .panel = panel,
            .blocks = blocks,
            .sums = sums + row * kPanelColumns,
            .sums_stride = kPanelColumns,
            .continues = first_block > 0,
            .ahead = ahead + first_line * blocks * kLineBytes,
            .ahead_lines = block_lines * (index + 1) / tiles() - first_line};
  }

  const CodeLayout& layout;
  const ProductTask& task;
  const GroupScales& groups;
  const Word* fields;  // of the whole panel
  const Word* codes;
  int first_block;
  int blocks;
  float* sums;
  const std::byte* ahead;
  int block_lines;  // to fetch
};

template <class Product>
void multiply_quantized(const CodeLayout& layout, const ProductTask& task, std::byte* scratch) {
  static_assert(Product::kChunkBlocks <= GroupScales::kMaxBlocks);
  [[maybe_unused]] const typename Product::Session session;
  auto* sums = reinterpret_cast<float*>(scratch);
  const int blocks = task.input.blocks;
  const int block_bytes = static_cast<int>(layout.panel_words * sizeof(Word) / blocks);
  const int distance =
      task.output.rows > 1 ? Product::kChunkBlocks * block_bytes : kStreamAheadBytes;
  GroupScales groups;
  for (int first = 0; first < blocks; first += Product::kChunkBlocks) {
    const int count = std::min(Product::kChunkBlocks, blocks - first);
    for (int index = 0; index < task.panel_count; ++index) {
      const Word* panel = task.panels + index * layout.panel_words;
      const Word* codes = panel + layout.start_of(Field::kCodes) / sizeof(Word);
      if (!layout.is_transposed()) {
        groups.read(layout, panel, first, count);
      }
      Product::multiply(
          {.layout = layout,
           .task = task,
           .groups = groups,
 .fields = panel,
           .codes = codes + first * layout.block_words(),
           .first_block = first,
           .blocks = count,
           .sums = sums + index * ProductTask::kMaxRows * kPanelColumns,
           .ahead = reinterpret_cast<const std::byte*>(codes) + first * block_bytes + distance,
           .block_lines = ceil_div(block_bytes, kLineBytes)});
    }
  }
  write_outputs(task, sums);
}

SAPWOOD_END_KERNELS
