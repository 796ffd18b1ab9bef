// The gate on what attention or a recurrence returns, with its norm.
#pragma once

#include <cstdint>

#include "ops/norm.h"

namespace sapwood {

struct OutputGateSpec {
  enum class Kind : uint8_t {
    kSigmoid,    // norm(values) * sigmoid(gates)
    kSilu,       // norm(values) * silu(gates)
    kSiluFirst,  // norm(values * silu(gates))
  };

  Kind kind = Kind::kSigmoid;
  int group_size = 0;  // each run of this many columns has a norm of its own
  Norm norm;           // optional; it has a scale for every column of every group
};

class OutputGateOp : public Op {
 public:
  // Works in place. Both are of the activation type.
  virtual void run(Tensor values, Tensor gates) const = 0;
};

}  // namespace sapwood
