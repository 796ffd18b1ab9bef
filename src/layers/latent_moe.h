// Nemotron's experts where `Moe` alone cannot run them: the routed ones may work in a narrower
// space, between two projections, and the shared one is a network of its own, which may have
// biases.
#pragma once

#include <optional>
#include <variant>

#include "layers/mlp.h"
#include "layers/moe.h"

namespace sapwood {

struct LatentMoeSettings {
  MoeSettings routed;    // with no shared expert
  MlpSettings shared;    // its biases are also those of the projections
  int latent_width = 0;  // 0: no projections
};

// Two parts of a sublayer's output.
class PendingSum final : public Pending {
 public:
  using Part = std::variant<PendingProduct, PendingExperts>;

  PendingSum(const Part& first, const PendingMlp& second) : first_(first), second_(second) {}

  void finish(Step& step, Tensor output, bool accumulate) const override;

 private:
  Part first_;
  PendingMlp second_;
};

class LatentMoe {
 public:
  LatentMoe(const Builder& builder, const LatentMoeSettings& settings);

  PendingSum operator()(Step& step, const Normed& input) const;

 private:
  Moe routed_;
  Mlp shared_;
  std::optional<Linear> fc1_latent_proj_;
  std::optional<Linear> fc2_latent_proj_;
  Norm identity_;
};

}  // namespace sapwood
