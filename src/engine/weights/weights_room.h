// Whether other weights can take the place of those that an engine has started with.
#pragma once

#include "engine/setup/assembly.h"
#include "exec/footprint.h"

namespace sapwood {

// What the scheduler, the tiers and the server rely on. Immutable.
class WeightsRoom {
 public:
  // `parts` have just been loaded from `checkpoint`.
  WeightsRoom(const ComputeParts& parts, ModelDescription model, const Checkpoint& checkpoint);

  // Throws a StartupError that says what does not fit.
  void check(const ModelDescription& model, const Checkpoint& checkpoint) const;

 private:
  Footprint plan(const ModelDescription& model, const Checkpoint& checkpoint) const;

  Setup setup_;
  Mesh first_rank_;  // of the crew
  ModelDescription model_;
  Footprint footprint_;
};

}  // namespace sapwood
