// Experts that let others in between their two products, as adapters need.
#pragma once

#include "ops/moe.h"

namespace sapwood {

// Both are of the activation type, with a token's slots side by side. Empty: nothing is let in.
struct ExpertOpening {
  Tensor terms;  // [tokens, slots * projections * inner_width] are added before the activation
  Tensor inner;  // [tokens, slots * inner_width] gets its results, for the experts that are here

  explicit operator bool() const { return terms.rows > 0; }
};

class OpenExpertsOp : public ExpertsOp {
 public:
  void run(const ExpertsArguments& arguments) const final { run_open(arguments, {}); }

  // Only an op from `bind_open_experts` takes an opening.
  virtual void run_open(const ExpertsArguments& arguments, const ExpertOpening& opening) const = 0;
};

}  // namespace sapwood
