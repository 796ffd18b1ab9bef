// The residual stream, and the boundary between it and a sublayer:
//
//   stream.add(attention(step, stream.normed(input_norm)));
//
// Both ends of the sublayer are deferred. `normed` computes nothing: the sublayer's first product
// applies the norm. The sublayer in turn leaves its last product to `add`, which has it summed
// straight into the stream. That product is a partial sum when its inputs are sharded, so `add` is
// the one place where ranks have to meet.
#pragma once

#include <cstdint>

#include "layers/norm.h"
#include "layers/step.h"

namespace sapwood {

// Float32 rows whose norm is still to be applied.
struct Normed {
  // For rows that no product takes straight away. Returns them in the activation type.
  Tensor apply(Step& step, const NormOp& op) const;

  Tensor rows;
  Norm norm;
};

// The last op of a sublayer, not yet run.
class Pending {
 public:
  // Writes this rank's term of the result. `output` is float32 [tokens, width].
  virtual void finish(Step& step, Tensor output, bool accumulate) const = 0;
  // Writes the sum of all ranks' terms.
  virtual void sum(Step& step, Tensor output, bool accumulate) const;

 protected:
  ~Pending() = default;
};

// Float32 whatever the weights are: the stream sums every layer's output, and can grow far beyond
// the range and precision of any one of them.
class Residual {
 public:
  // Starts from `rows`. Whatever the step allocates from now on lives until the next `add`.
  Residual(Step& step, Tensor rows);

  Tensor rows() const { return rows_; }
  Normed normed(const Norm& norm) const { return {rows_, norm}; }

  void add(const Pending& output);
  void add(const Pending& output, const OutputNorm& norm);

 private:
  Step& step_;
  Tensor rows_;
  int64_t kept_bytes_;  // of the arena
};

}  // namespace sapwood
