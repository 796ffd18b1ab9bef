// Weights whose rows are read in another order than the checkpoint's, so that no kernel has to
// shuffle activations. Nothing is read until a back end asks for it.
#pragma once

#include <vector>

#include "format/weight_views.h"

namespace sapwood {

// Indices into the first dimension of a weight.
class RowOrder {
 public:
  RowOrder& append(int first, int count);
  // Rotary rows. If `interleaved`, the checkpoint pairs neighbours; the even ones then come first.
  RowOrder& append_rotary(int first, int count, bool interleaved);

  WeightSource pick(const WeightSource& source) const { return sapwood::pick(source, rows_); }
  const std::vector<int>& rows() const { return rows_; }

 private:
  std::vector<int> rows_;
};

}  // namespace sapwood
