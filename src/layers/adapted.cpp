#include "layers/adapted.h"

#include <utility>

namespace sapwood {

AdaptedProduct::AdaptedProduct(const Builder& builder, std::vector<Projection> parts, Gate gate)
    : site_(builder.adapt(std::move(parts), {.gate = gate})),
      norm_(site_ ? builder.bind_norm(site_->inputs) : nullptr) {}

// A site takes the same memory with or without adapters, since the dry run has none.
void AdaptedProduct::run(Step& step, const LinearOp& op, LinearArguments arguments,
                         const int32_t* tokens) const {
  if (!site_) {
    step.run(op, arguments);
    return;
  }
  const int64_t kept_bytes = step.arena().used_bytes();
  const int rows = arguments.input.rows;
  const Tensor normed = step.activations(rows, arguments.norm ? site_->inputs : 0);
  if (arguments.norm && step.has_adapters()) {
    step.run(*norm_, std::exchange(arguments.norm, {}), std::exchange(arguments.input, normed),
             normed, /*accumulate=*/false);
  }
  Tensor gated;
  if (site_->gate != Gate::kNone) {
    gated = std::exchange(arguments.output, step.activations(rows, site_->starts[site_->parts]));
  }
  step.run(op, arguments);
  step.adapt({*site_, arguments.input, arguments.output, gated, tokens});
  step.arena().rewind(kept_bytes);
}

}  // namespace sapwood
