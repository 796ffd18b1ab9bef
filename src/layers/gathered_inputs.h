// A product whose inputs ranks divide, but whose weight they cannot: an activation order scatters
// each group of its scales over all inputs. So the ranks gather the inputs, and each computes some
// outputs whole. Its partial sum is those, with zeros for the others.
#pragma once

#include "layers/adapted.h"

namespace sapwood {

class GatheredInputs {
 public:
  // For the weight's outputs, whose ranges then start at aligned columns.
  static constexpr int kOutputUnit = 8;

  static bool are_needed(const WeightSource& whole, int input_unit, Peer peer);

  GatheredInputs(const Builder& builder, int inputs, int input_unit, int outputs);

  // Of the rank.
  int own_inputs() const { return own_inputs_.count; }

  // `op` has the rank's outputs and all inputs. The arguments have its inputs and all outputs.
  void run(Step& step, const AdaptedProduct& adapted, const LinearOp& op,
           const LinearArguments& arguments) const;

 private:
  Team team_;
  int inputs_;
  int input_unit_;
  Portion own_inputs_;
  Portion own_outputs_;
  const float* zeros_;  // a row of outputs
};

}  // namespace sapwood
