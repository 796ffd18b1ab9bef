// One or more projections of the same input, run as a single product.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "layers/builder.h"
#include "layers/residual.h"
#include "layers/step.h"

namespace sapwood {

struct LinearSettings {
  // The module that stores each projection, or one module that stores them all, stacked.
  std::vector<std::string> modules;
  int inputs = 0;
  std::vector<int> outputs;  // of each projection
  Sharding sharding;
  bool bias = false;
  Gate gate = Gate::kNone;
};

class PendingProduct final : public Pending {
 public:
  PendingProduct(const LinearOp& op, Tensor input) : op_(op), input_(input) {}

  void finish(Step& step, Tensor output, bool accumulate) const override;

 private:
  const LinearOp& op_;
  Tensor input_;
};

class Linear {
 public:
  Linear(const Builder& builder, const LinearSettings& settings);

  // Opens a sublayer. Returns the projections side by side, or their gated product.
  Tensor operator()(Step& step, const Normed& input) const;

  // Closes a sublayer.
  PendingProduct deferred(Tensor input) const { return {*op_, input}; }

 private:
  std::unique_ptr<LinearOp> op_;
  int outputs_ = 0;
};

}  // namespace sapwood
