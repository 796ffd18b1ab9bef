// Panels of float32 or bfloat16 weights.
#include <algorithm>
#include <bit>
#include <cstring>

#include "backend/cpu/packed_matrix.h"

namespace sapwood::cpu {
namespace {

// Writes up to one block of values down a column of a panel.
template <class Value>
void fill_block(const std::byte* source, int count, Word* column) {
  Value values[kBlock] = {};
  count >= kBlock ? std::memcpy(values, source, sizeof values)
                  : std::memcpy(values, source, count * sizeof(Value));
  for (int word = 0; word < kBlock * sizeof(Value) / sizeof(Word); ++word) {
    column[word * kPanelColumns] = values[word];
    if constexpr (sizeof(Value) == 2) {
      column[word * kPanelColumns] |= Word{values[kHalfBlock + word]} << 16;
    }
  }
}

class DenseMatrix final : public PackedMatrix {
 public:
  DenseMatrix(const MatrixSpec& spec, DType dtype, const Kernels& kernels)
      : PackedMatrix(spec, kernels.tiling, dense_panel_words(spec.inputs(), dtype)),
        dtype_(dtype),
        kernels_(kernels) {}

  std::string kernels() const override { return kernels_.name; }

  void pack_input(const Norm& norm, const float* input, const PackedRows& packed,
                  int row) const override {
    kernels_.pack_input(norm, input, inputs(), packed, row);
  }

  void multiply(const ProductTask& task, std::byte* scratch) const override {
    kernels_.multiply(task, scratch);
  }

  void read_row(int row, std::span<float> out) const override {
    SAPWOOD_CHECK(gate() == Gate::kNone && row >= 0 && row < outputs() && out.size() == inputs());
    const Word* column = panel(row / kPanelColumns) + row % kPanelColumns;
    for (size_t index = 0; index < out.size(); ++index) {
      if (dtype_ == DType::kF32) {
        out[index] = std::bit_cast<float>(column[index * kPanelColumns]);
      } else {
        out[index] = bf16_to_float(column[pair_word(index) * kPanelColumns] >> pair_shift(index));
      }
    }
  }

 private:
  void fill_columns(const WeightSource& part, int first_row, int count, Word* panel, int column,
                    Staging& staging) const override {
    const int64_t width = inputs();
    const int64_t value_bytes = element_bytes(dtype_);
    staging.values.resize(std::max<size_t>(staging.values.size(), count * value_bytes * width));
    part.read_as(dtype_, first_row * width, count * width, staging.values.data());
    Word* columns = panel + column;
    for (int start = 0; start < width; start += kBlock) {
      for (int row = 0; row < count; ++row) {
        const std::byte* source = staging.values.data() + (row * width + start) * value_bytes;
        dtype_ == DType::kF32 ? fill_block<uint32_t>(source, inputs() - start, columns + row)
                              : fill_block<uint16_t>(source, inputs() - start, columns + row);
      }
      columns += block_words(dtype_) * kPanelColumns;
    }
  }

  DType dtype_;
  const Kernels& kernels_;
};

}  // namespace

std::shared_ptr<PackedMatrix> make_dense_matrix(const MatrixSpec& spec, DType dtype,
                                                const Kernels& kernels) {
  return std::make_shared<DenseMatrix>(spec, dtype, kernels);
}

}  // namespace sapwood::cpu
