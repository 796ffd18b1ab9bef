// RMS norms, read from a checkpoint.
#pragma once

#include <memory>

#include "layers/builder.h"
#include "layers/step.h"

namespace sapwood {

struct NormSettings {
  int width = 0;
  float epsilon = 0;
  float scale_offset = 0;  // added to the stored weight, which some families keep around zero

  NormSettings over(int other_width) const { return {other_width, epsilon, scale_offset}; }
};

// Most norms are only data, which the op that follows them applies.
Norm load_norm(const Builder& builder, const NormSettings& settings);

// A norm on what a sublayer returns. No op follows it, so it has one of its own.
class OutputNorm {
 public:
  OutputNorm(const Builder& builder, const NormSettings& settings);

  // sum += norm(rows), both in float32.
  void accumulate(Step& step, Tensor rows, Tensor sum) const;

 private:
  Norm norm_;
  std::unique_ptr<NormOp> op_;
};

}  // namespace sapwood
