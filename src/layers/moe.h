// The mixture-of-experts sublayer: a router picks a few small feed-forward networks for each token,
// and their outputs are summed by weight.
#pragma once

#include <memory>

#include "layers/builder.h"
#include "layers/moe_settings.h"
#include "layers/residual.h"

namespace sapwood {

class PendingExperts final : public Pending {
 public:
  PendingExperts(const ExpertsOp& op, const Normed& input, Routing routing,
                 const ExpertsOp* shared = nullptr, Routing shared_routing = {})
      : op_(op),
        input_(input),
        routing_(routing),
        shared_(shared),
        shared_routing_(shared_routing) {}

  void finish(Step& step, Tensor output, bool accumulate) const override;

 private:
  const ExpertsOp& op_;
  Normed input_;
  Routing routing_;
  const ExpertsOp* shared_;
  Routing shared_routing_;
};

class Moe {
 public:
  Moe(const Builder& builder, const MoeSettings& settings);

  PendingExperts operator()(Step& step, const Normed& input) const {
    return (*this)(step, input, input);
  }
  // The router reads `input`, and the experts `rows`.
  PendingExperts operator()(Step& step, const Normed& input, const Normed& rows) const;

 private:
  RouteSpec route_spec_;
  std::unique_ptr<LinearOp> router_;
  std::unique_ptr<RouteOp> route_;
  std::unique_ptr<ExpertsOp> experts_;
  // Only for a shared expert that is quantized or divided otherwise than the routed ones.
  std::unique_ptr<NormOp> norm_;
  std::unique_ptr<RouteOp> shared_route_;
  std::unique_ptr<ExpertsOp> shared_;
};

}  // namespace sapwood
