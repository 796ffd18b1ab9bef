// A weight matrix as consecutive panels, each of which is read from start to end.
#pragma once

#include <span>
#include <vector>

#include "backend/cpu/kernels.h"
#include "ops/backend.h"

namespace sapwood::cpu {

class PackedMatrix final : public Matrix {
 public:
  PackedMatrix(const MatrixSpec& spec, DType dtype);

  int inputs() const { return inputs_; }
  int outputs() const { return outputs_; }
  Gate gate() const { return gate_; }
  int blocks() const { return ceil_div(inputs_, kBlock); }
  int panels() const { return ceil_div(outputs_, panel_outputs(gate_)); }
  int64_t bytes() const { return panels() * panel_words() * sizeof(Word); }
  const Word* panel(int index) const { return words() + index * panel_words(); }

  // Loading: takes `bytes()` of zeros, and then any thread may fill any panel.
  void place(Buffer storage) { storage_ = std::move(storage); }
  void fill_panel(int index, const MatrixSpec& spec, std::vector<std::byte>& staging) const;

  void read_row(int row, std::span<float> out) const;

 private:
  Word* words() const { return reinterpret_cast<Word*>(storage_.get()); }
  int64_t panel_words() const { return int64_t{blocks()} * block_words(dtype_) * kPanelColumns; }

  // Copies `count` rows of the stacked parts into the columns that start at `columns`.
  void fill_columns(const MatrixSpec& spec, int first_row, int count, Word* columns,
                    std::vector<std::byte>& staging) const;

  DType dtype_;
  Gate gate_;
  int inputs_;
  int outputs_;
  Buffer storage_;
};

}  // namespace sapwood::cpu
