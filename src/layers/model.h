// What a model is to the executor: immutable layers that know no device, request or schedule.
#pragma once

#include <functional>
#include <memory>

#include "format/tensor.h"

namespace sapwood {

class Builder;
class Step;

// The functions only enqueue ops. They take memory from the step alone, and may branch on the
// step's shape and on nothing else, so that a captured graph can stand in for them.
class Model {
 public:
  virtual ~Model() = default;

  virtual int vocabulary() const = 0;
  // Of those that this stage of a pipeline has.
  virtual int first_layer() const { return 0; }

  // Feeds the step's tokens and caches them. Returns float32 [tokens, width].
  virtual Tensor forward(Step& step) const = 0;

  // Turns some rows of what `forward` returned into float32 [rows, vocabulary].
  virtual void head(Step& step, Tensor hidden, Tensor logits) const = 0;

  // Turns such rows into what the head's product reads: the model's last hidden states, in float32.
  virtual void last_states(Step& step, Tensor hidden, Tensor states) const = 0;
};

using ModelFactory = std::function<std::unique_ptr<Model>(const Builder&)>;

}  // namespace sapwood
