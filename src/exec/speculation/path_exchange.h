// Moves the accepted path of a tree into place in the target's striped planes, among the ranks that
// divide their positions. With chains, or with no such planes, it takes no memory and does nothing.
#pragma once

#include <vector>

#include "exec/memory_plan.h"
#include "exec/speculation/drafter.h"
#include "layers/step.h"

namespace sapwood {

class PathExchange {
 public:
  // A round verifies at most `round_tokens`. The first two must outlive this.
  PathExchange(const StepResources& resources, const Drafter& drafter, const RoundShape& largest,
               int round_tokens, MemoryPlan& memory);

  // What the caller must upload to `planes`, once the resources have theirs.
  std::vector<StripedPlane> list_planes() const;
  StripedPlane* planes() const { return planes_; }

  // Follows AcceptPaths.
  void compact(const Round& round, const int32_t* paths) const;

 private:
  int row_words(const Assembly::Claim& claim) const;

  const StepResources& resources_;
  const SpeculationOp& op_;
  Stripe stripe_;
  std::vector<int> claims_;  // those that are striped
  int token_words_ = 0;

  Allocation memory_;
  StripedPlane* planes_ = nullptr;
  uint32_t* outgoing_ = nullptr;
  uint32_t* incoming_ = nullptr;
};

}  // namespace sapwood
