// RMS normalization of the residual stream.
#pragma once

#include "format/tensor.h"
#include "ops/op.h"

namespace sapwood {

// y = x / sqrt(mean(x * x) + epsilon) * scale
struct Norm {
  const float* scale = nullptr;  // [columns] in the back end's memory; null: no norm
  float epsilon = 0;

  constexpr explicit operator bool() const { return scale != nullptr; }
};

class NormOp : public Op {
 public:
  // `input` is float32; `output` is float32 or of the activation type, and may be `input`.
  // With `accumulate`, the result is added to `output`, which is then float32.
  virtual void run(const Norm& norm, Tensor input, Tensor output, bool accumulate) const = 0;
};

}  // namespace sapwood
