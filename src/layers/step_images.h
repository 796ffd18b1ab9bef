// What pictures change in a step of a model that sees them.
#pragma once

#include "layers/assembly.h"

namespace sapwood {

// A pass may have only some of the step's tokens, from `first_token` on.
class StepImages {
 public:
  // Enqueues the angles in place of the rotary's own op, if its positions have several axes.
  virtual bool rotate(RotaryId rotary, const Batch& batch, int first_token,
                      Tensor angles) const = 0;

  // Puts the features of pictures into their tokens' rows of the residual stream: before any layer
  // in place of the embeddings, and after some layers on top of what is there.
  virtual void insert(int layers_done, int first_token, Tensor stream) const = 0;

 protected:
  ~StepImages() = default;
};

}  // namespace sapwood
