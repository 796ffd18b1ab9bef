// A product that is small enough for one thread to pack and multiply, in its own scratch memory.
#pragma once

#include "backend/cpu/ops.h"
#include "backend/cpu/packed_matrix.h"

namespace sapwood::cpu {

class SmallProduct {
 public:
  static constexpr int kMaxRows = 192;  // a multiple of every tile's height

  // Reserves the scratch memory, and `spare_bytes` more for the caller.
  SmallProduct(Workers& workers, int inputs, int64_t spare_bytes = 0);

  std::byte* spare(int thread) const;
  void pack(int thread, int row, const float* values) const;
  // The packed rows, as many as `output` has, times consecutive panels.
  void multiply(int thread, const Word* panels, int64_t panel_words, Tensor output) const;
  // Packs `input` as the matrix wants it, and multiplies.
  void multiply(int thread, const PackedMatrix& matrix, Tensor input, Tensor output) const;

 private:
  PackedRows packed(int thread) const;

  Workers& workers_;
  int inputs_;
  int64_t packed_bytes_;
};

}  // namespace sapwood::cpu
