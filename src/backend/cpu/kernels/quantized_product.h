// What products with quantized weights share: their inputs, and the walk through a task's panels.
//
// A chunk of a panel is small enough to stay in the first-level cache once it is unpacked. Its
// tiles share the work of fetching the next one.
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

// One pass's share of fetching the next chunk.
struct Fetcher {
  void fetch_block() {
    for (int line = 0; line < block_lines; ++line, next += kLineBytes) {
      prefetch(next);
    }
  }

  const std::byte* next;
  int block_lines;
};

struct Chunk {
  Tile tile(int index) const { return tile_of(index, codes, fetcher(index, tiles)); }

  // Where the codes are unpacked or widened first, that is one more pass.
  Fetcher fetcher_while_copying() const { return fetcher(0, tiles + 1); }
  Tile tile_of_copy(int index, const Word* copy) const {
    return tile_of(index, copy, fetcher(index + 1, tiles + 1));
  }

  Fetcher fetcher(int pass, int passes) const {
    const int lines = layout.block_words() * static_cast<int>(sizeof(Word)) / kLineBytes;
    const int first = lines * pass / passes;
    return {ahead + first * blocks * kLineBytes, lines * (pass + 1) / passes - first};
  }

  Tile tile_of(int index, const Word* panel, Fetcher share) const {
    const PackedRows& input = task.input;
    const int row = index * input.tile_rows;
    return {.input = input.data + (index * input.blocks + first_block) * input.block_stride(),
            .input_block_stride = input.block_stride(),
            .rows = std::min(input.tile_rows, task.output.rows - row),
            .panel = panel,
            .blocks = blocks,
            .sums = sums + row * kPanelColumns,
            .sums_stride = kPanelColumns,
            .continues = first_block > 0,
            .ahead = share.next,
            .ahead_lines = share.block_lines};
  }

  const CodeLayout& layout;
  const ProductTask& task;
  const GroupScales& groups;
  const Word* fields;  // of the whole panel
  const Word* codes;
  int first_block;
  int blocks;
  int tiles;
  float* sums;
  const std::byte* ahead;
};

template <class Product>
void multiply_quantized(const CodeLayout& layout, const ProductTask& task, std::byte* scratch) {
  static_assert(Product::kChunkBlocks <= GroupScales::kMaxBlocks);
  [[maybe_unused]] const typename Product::Session session;
  auto* sums = reinterpret_cast<float*>(scratch);
  const int blocks = task.input.blocks;
  const int chunk_blocks = ceil_div(blocks, ceil_div(blocks, Product::kChunkBlocks));
  const int tiles = ceil_div(task.output.rows, task.input.tile_rows);
  const auto codes_at = [&](int panel, int block) {
    return task.panels + panel * layout.panel_words +
           layout.start_of(Field::kCodes) / sizeof(Word) + block * layout.block_words();
  };
  GroupScales groups;
  for (int first = 0; first < blocks; first += chunk_blocks) {
    const int count = std::min(chunk_blocks, blocks - first);
    for (int index = 0; index < task.panel_count; ++index) {
      const Word* panel = task.panels + index * layout.panel_words;
      // After the very last chunk comes the next task, which this thread most likely runs.
      const Word* next = index + 1 < task.panel_count ? codes_at(index + 1, first)
                         : first + count < blocks     ? codes_at(0, first + count)
                                                      : codes_at(task.panel_count, 0);
      if (!layout.is_transposed()) {
        groups.read(layout, panel, first, count, panel + task.panel_count * layout.panel_words,
                    next);
      }
      Product::multiply({.layout = layout,
                         .task = task,
                         .groups = groups,
                         .fields = panel,
                         .codes = codes_at(index, first),
                         .first_block = first,
                         .blocks = count,
                         .tiles = tiles,
                         .sums = sums + index * ProductTask::kMaxRows * kPanelColumns,
                         .ahead = reinterpret_cast<const std::byte*>(next)});
    }
  }
  write_outputs(task, sums);
}

SAPWOOD_END_KERNELS
