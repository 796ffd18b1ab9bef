// The mixture-of-experts sublayer: a router picks a few small feed-forward networks for each token,
// and their outputs are summed by weight.
#pragma once

#include <memory>

#include "layers/adapted.h"
#include "layers/adapted_experts.h"
#include "layers/builder.h"
#include "layers/moe_settings.h"
#include "layers/residual.h"

namespace sapwood {

class Ferry;
class Moe;

class PendingExperts final : public Pending {
 public:
  PendingExperts(const Moe& moe, const Normed& input, Routing routing, Routing shared_routing = {})
      : moe_(moe), input_(input), routing_(routing), shared_routing_(shared_routing) {}

  void finish(Step& step, Tensor output, bool accumulate) const override;

 private:
  const Moe& moe_;
  Normed input_;
  Routing routing_;
  Routing shared_routing_;
};

// All ranks of a stage divide the routed experts. Each attention group has a router and a shared
// expert of its own.
class Moe {
 public:
  Moe(const Builder& builder, const MoeSettings& settings);

  PendingExperts operator()(Step& step, const Normed& input) const {
    return (*this)(step, input, input);
  }
  // The router reads `input`, and the experts `rows`.
  PendingExperts operator()(Step& step, const Normed& input, const Normed& rows) const;

 private:
  friend PendingExperts;

  RouteSpec route_spec_;
  std::unique_ptr<LinearOp> router_;
  std::unique_ptr<RouteOp> route_;
  std::unique_ptr<ExpertsOp> experts_;
  std::shared_ptr<const Ferry> ferry_;  // null if every rank has every token already
  std::unique_ptr<NormOp> norm_;        // with that, or with the next two
  // Only for a shared expert that is quantized or divided otherwise than the routed ones.
  std::unique_ptr<RouteOp> shared_route_;
  std::unique_ptr<ExpertsOp> shared_;

  AdaptedProduct adapted_router_;
  AdaptedExperts adapted_experts_;
  AdaptedExperts adapted_shared_;
};

}  // namespace sapwood
