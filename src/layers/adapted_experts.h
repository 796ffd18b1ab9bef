// Experts as adapters see them. The terms of the first product enter before the activation, through
// an opening in the op. Those of the second are added to its result.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "layers/builder.h"
#include "layers/moe_settings.h"
#include "layers/step.h"

namespace sapwood {

// The router's rows, and then the shared expert's gate if there is one.
std::vector<Projection> router_projections(const MoeSettings& settings);

// Whether the options ask for adapters on them, and the mesh allows it.
bool adapts_routed_experts(const Builder& builder);
bool adapts_shared_expert(const Builder& builder, const MoeSettings& settings);

class AdaptedExperts {
 public:
  // `experts` and `inner` are what this rank has of the experts and of their inner columns.
  static AdaptedExperts routed(const Builder& builder, const MoeSettings& settings, Portion experts,
                               Portion inner);
  static AdaptedExperts shared(const Builder& builder, const MoeSettings& settings, Portion inner);

  bool is_adapted() const { return up_.has_value(); }

  // Binds the op, in the form that `run` needs.
  std::unique_ptr<ExpertsOp> bind(const Builder& builder, const ExpertsSpec& spec,
                                  std::string label);
  // If it is adapted, the input must have been normed.
  void run(Step& step, const ExpertsOp& op, const ExpertsArguments& arguments) const;

 private:
  std::optional<LowRankSite> up_;
  std::optional<LowRankSite> down_;
  const OpenExpertsOp* open_ = nullptr;  // the same op
};

}  // namespace sapwood
