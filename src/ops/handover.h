// What an op offers if it can leave its output in the form that the next product multiplies,
// such as 8-bit codes, which saves a pass over it.
#pragma once

#include "ops/linear.h"

namespace sapwood {

class Handover {
 public:
  // Promises that every run of this op is followed by one of `consumer` on its output, which
  // nothing else touches. That tensor may then stay unwritten.
  virtual void hand_over_to(LinearOp& consumer) = 0;

 protected:
  ~Handover() = default;
};

inline void offer_handover(Op& producer, LinearOp& consumer) {
  if (auto* handover = dynamic_cast<Handover*>(&producer)) {
    handover->hand_over_to(consumer);
  }
}

}  // namespace sapwood
