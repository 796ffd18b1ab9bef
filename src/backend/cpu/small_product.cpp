#include "backend/cpu/small_product.h"

#include <algorithm>

namespace sapwood::cpu {
namespace {

constexpr int kTaskColumns = ProductTask::kMaxPanels * kPanelColumns;

}  // namespace

SmallProduct::SmallProduct(Workers& workers, int inputs, int64_t spare_bytes)
    : workers_(workers),
      inputs_(inputs),
      packed_bytes_(sizeof(Word) * kMaxRows * ceil_div(inputs, kBlock) *
                    workers.kernels.tiling.input_words) {
  static_assert(kMaxRows <= ProductTask::kMaxRows);
  SAPWOOD_CHECK(kMaxRows % workers.kernels.tiling.tile_rows == 0);
  workers.own.reserve(ProductTask::kScratchBytes + packed_bytes_ + spare_bytes);
}

PackedRows SmallProduct::packed(int thread) const {
  return {reinterpret_cast<Word*>(workers_.scratch_of(thread) + ProductTask::kScratchBytes),
          workers_.kernels.tiling.tile_rows, ceil_div(inputs_, kBlock),
          workers_.kernels.tiling.input_words};
}

std::byte* SmallProduct::spare(int thread) const {
  return workers_.scratch_of(thread) + ProductTask::kScratchBytes + packed_bytes_;
}

void SmallProduct::pack(int thread, int row, const float* values) const {
  workers_.kernels.pack_input({}, values, inputs_, packed(thread), row);
}

void SmallProduct::multiply(int thread, const Word* panels, int64_t panel_words,
                            Tensor output) const {
  for (int column = 0; column < output.columns; column += kTaskColumns) {
    const int columns = std::min(kTaskColumns, output.columns - column);
    workers_.kernels.multiply({.input = packed(thread),
                               .panels = panels + column / kPanelColumns * panel_words,
                               .panel_count = ceil_div(columns, kPanelColumns),
                               .output = output.column_range(column, columns)},
                              workers_.scratch_of(thread));
  }
}

void SmallProduct::multiply(int thread, const PackedMatrix& matrix, Tensor input,
                            Tensor output) const {
  const PackedRows rows = matrix.packed_rows(packed(thread).data, input.rows);
  for (int row = 0; row < input.rows; ++row) {
    matrix.pack_input({}, input.row<float>(row), rows, row);
  }
  for (int column = 0; column < output.columns; column += kTaskColumns) {
    const int columns = std::min(kTaskColumns, output.columns - column);
    matrix.multiply(matrix.task(rows, column / kPanelColumns, output.column_range(column, columns)),
                    workers_.scratch_of(thread));
  }
}

}  // namespace sapwood::cpu
