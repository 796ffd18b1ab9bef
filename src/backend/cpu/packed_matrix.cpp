#include "backend/cpu/packed_matrix.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace sapwood::cpu {
namespace {

void read_rows(const MatrixSpec& spec, DType dtype, int64_t first, int64_t count, std::byte* out) {
  const int64_t inputs = spec.inputs();
  for (const WeightSource& part : spec.parts) {
    const int64_t taken = std::min(count, part.rows() - first);
    if (taken > 0) {
      part.read_as(dtype, first * inputs, taken * inputs, out);
      out += taken * inputs * element_bytes(dtype);
      count -= taken;
    }
    first = std::max<int64_t>(first - part.rows(), 0);
  }
}

// Writes up to one block of values down a column of a panel.
template <class Element>
void fill_block(const std::byte* source, int count, Word* column) {
  Element values[kBlock] = {};
  count >= kBlock ? std::memcpy(values, source, sizeof values)
                  : std::memcpy(values, source, count * sizeof(Element));
  for (int word = 0; word < kBlock * sizeof(Element) / sizeof(Word); ++word) {
    column[word * kPanelColumns] = values[word];
    if constexpr (sizeof(Element) == 2) {
      column[word * kPanelColumns] |= Word{values[kHalfBlock + word]} << 16;
    }
  }
}

}  // namespace

PackedMatrix::PackedMatrix(const MatrixSpec& spec, DType dtype)
    : dtype_(dtype), gate_(spec.gate), inputs_(spec.inputs()), outputs_(spec.outputs()) {}

void PackedMatrix::fill_panel(int index, const MatrixSpec& spec,
                              std::vector<std::byte>& staging) const {
  const int width = panel_outputs(gate_);
  const int first = index * width;
  const int count = std::min(width, outputs_ - first);
  Word* target = words() + index * panel_words();
  fill_columns(spec, first, count, target, staging);
  if (gate_ != Gate::kNone) {
    fill_columns(spec, outputs_ + first, count, target + width, staging);
  }
}

void PackedMatrix::fill_columns(const MatrixSpec& spec, int first_row, int count, Word* columns,
                                std::vector<std::byte>& staging) const {
  const int64_t value_bytes = element_bytes(dtype_);
  staging.resize(std::max<size_t>(staging.size(), count * value_bytes * inputs_));
  read_rows(spec, dtype_, first_row, count, staging.data());
  for (int start = 0; start < inputs_; start += kBlock) {
    for (int64_t column = 0; column < count; ++column) {
      const std::byte* source = staging.data() + (column * inputs_ + start) * value_bytes;
      dtype_ == DType::kF32 ? fill_block<uint32_t>(source, inputs_ - start, columns + column)
                            : fill_block<uint16_t>(source, inputs_ - start, columns + column);
    }
    columns += block_words(dtype_) * kPanelColumns;
  }
}

void PackedMatrix::read_row(int row, std::span<float> out) const {
  SAPWOOD_CHECK(gate_ == Gate::kNone && row >= 0 && row < outputs_ && out.size() == inputs_);
  const Word* column = panel(row / kPanelColumns) + row % kPanelColumns;
  for (size_t index = 0; index < out.size(); ++index) {
    if (dtype_ == DType::kF32) {
      out[index] = std::bit_cast<float>(column[index * kPanelColumns]);
    } else {
      const Word pair = column[(index / kBlock * kHalfBlock + index % kHalfBlock) * kPanelColumns];
      out[index] = bf16_to_float(index % kBlock < kHalfBlock ? pair : pair >> 16);
    }
  }
}

}  // namespace sapwood::cpu
