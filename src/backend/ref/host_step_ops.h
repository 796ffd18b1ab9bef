// The step ops that have next to no arithmetic, and so are the same on every host back end.
#pragma once

#include "ops/step_ops.h"

namespace sapwood::ref {

class HostStepOps : public StepOps {
 public:
  void begin(const Batch& batch) const final;
  void gather(Tensor input, const int32_t* indices, Tensor output) const final;
  void adjust(const Batch& batch, const Adjustments& adjustments, Tensor logits,
              Tensor adjusted) const override;
  void score_watched(Tensor logits, const Candidate* scores, int top_count, const TokenId* watched,
                     int width, float* logprobs) const final;

 protected:
  // Rows do not affect each other.
  static void adjust_row(const Batch& batch, const Adjustments& adjustments, int index,
                         Tensor logits, Tensor adjusted);
};

}  // namespace sapwood::ref
