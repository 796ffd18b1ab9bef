// A weight matrix as consecutive panels, each of which is read from start to end, and the kernels
// that multiply by it.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backend/cpu/kernels.h"
#include "ops/backend.h"

namespace sapwood::cpu {

class PackedMatrix : public Matrix {
 public:
  // Memory that a thread reuses from one panel to the next.
  struct Staging {
    std::vector<std::byte> values;
    QuantizedRows quantized;
  };

  int inputs() const { return inputs_; }
  int outputs() const { return outputs_; }
  Gate gate() const { return gate_; }
  int blocks() const { return ceil_div(inputs_, kBlock); }
  int panels() const { return ceil_div(outputs_, panel_outputs(gate_)); }
  int64_t bytes() const { return panels() * panel_words_ * sizeof(Word); }
  const Word* panel(int index) const { return words() + index * panel_words_; }

  // Loading: takes `bytes()` of zeros, and then any thread may fill any panel.
  void place(Buffer storage) { storage_ = std::move(storage); }
  void fill_panel(int index, const MatrixSpec& spec, Staging& staging) const;

  // How inputs are packed, and for a batch of `rows`, the most even tiles.
  const Tiling& tiling() const { return tiling_; }
  PackedRows packed_rows(void* data, int rows) const;

  // For the columns of `output`, which begin with those of `first_panel`. It has no bias.
  ProductTask task(const PackedRows& input, int first_panel, Tensor output) const {
    return {.input = input,
            .panels = panel(first_panel),
            .panel_count = ceil_div(output.columns, panel_outputs(gate_)),
            .gate = gate_,
            .output = output};
  }

  virtual std::string kernels() const = 0;
  virtual void pack_input(const Norm& norm, const float* input, const PackedRows& packed,
                          int row) const = 0;
  virtual void multiply(const ProductTask& task, std::byte* scratch) const = 0;
  virtual void read_row(int row, std::span<float> out) const = 0;

 protected:
  PackedMatrix(const MatrixSpec& spec, Tiling tiling, int64_t panel_words);

 private:
  Word* words() const { return reinterpret_cast<Word*>(storage_.get()); }

  // Copies `count` rows of one part into a panel, from its column `column` on.
  virtual void fill_columns(const WeightSource& part, int first_row, int count, Word* panel,
                            int column, Staging& staging) const = 0;

  Gate gate_;
  int inputs_;
  int outputs_;
  Tiling tiling_;
  int64_t panel_words_;
  Buffer storage_;
};

// In float32 or bfloat16, as `kernels` take them.
std::shared_ptr<PackedMatrix> make_dense_matrix(const MatrixSpec& spec, DType dtype,
                                                const Kernels& kernels);

// Keeps codes as they are, where the parts have them and `CodeLayout` can hold them. With `dtype`
// bfloat16, those that stand for integers run on `integers`; all others are widened to `dtype`.
std::shared_ptr<PackedMatrix> make_matrix(const MatrixSpec& spec, DType dtype,
                                          const Kernels& kernels, const QuantizedKernels& integers);

}  // namespace sapwood::cpu
