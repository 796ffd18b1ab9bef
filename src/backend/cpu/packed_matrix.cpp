#include "backend/cpu/packed_matrix.h"

#include <algorithm>

namespace sapwood::cpu {

PackedMatrix::PackedMatrix(const MatrixSpec& spec, Tiling tiling, int64_t panel_words)
    : gate_(spec.gate),
      inputs_(spec.inputs()),
      outputs_(spec.outputs()),
      tiling_(tiling),
      panel_words_(panel_words) {}

void PackedMatrix::fill_panel(int index, const MatrixSpec& spec, Staging& staging) const {
  const int width = panel_outputs(gate_);
  const int count = std::min(width, outputs_ - index * width);
  for (int half = 0; half * width < kPanelColumns; ++half) {
    int first = half * outputs_ + index * width;  // counted from the start of each part in turn
    for (const WeightSource& part : spec.parts) {
      const int rows = static_cast<int>(part.rows());
      const int begin = std::max(first, 0);
      if (const int end = std::min(first + count, rows); begin < end) {
        fill_columns(part, begin, end - begin, words() + index * panel_words_,
                     half * width + begin - first, staging);
      }
      first -= rows;
    }
  }
}

PackedRows PackedMatrix::packed_rows(void* data, int rows) const {
  const int tiles = ceil_div(rows, tiling_.tile_rows);
  return {static_cast<Word*>(data), round_up(ceil_div(rows, tiles), tiling_.tile_row_multiple),
          blocks(), tiling_.input_words};
}

}  // namespace sapwood::cpu
