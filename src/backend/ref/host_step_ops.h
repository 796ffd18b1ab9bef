// The step ops that only move integers and rows, and so are the same on every host back end.
#pragma once

#include "ops/step_ops.h"

namespace sapwood::ref {

class HostStepOps : public StepOps {
 public:
  void begin(const Batch& batch) const final;
  void gather(Tensor input, const int32_t* indices, Tensor output) const final;
};

}  // namespace sapwood::ref
