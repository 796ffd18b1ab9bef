// A product as adapters see it: they may add their terms to it, or leave it as it is.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "layers/builder.h"
#include "layers/step.h"

namespace sapwood {

class AdaptedProduct {
 public:
  AdaptedProduct() = default;
  AdaptedProduct(const Builder& builder, std::vector<Projection> parts, Gate gate = Gate::kNone);

  // If so, its matrix must be loaded without the gate, which is applied after the terms.
  bool is_adapted() const { return site_.has_value(); }

  // `tokens` is as in LowRankOperands.
  void run(Step& step, const LinearOp& op, LinearArguments arguments,
           const int32_t* tokens = nullptr) const;

 private:
  std::optional<LowRankSite> site_;
  std::unique_ptr<NormOp> norm_;  // with a site, whose terms need the normed rows too
};

}  // namespace sapwood
