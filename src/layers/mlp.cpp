#include "layers/mlp.h"

namespace sapwood {
namespace {

// Both products cut the inner width at the same places, which the blocks of the second decide.
int inner_unit(const Builder& builder, const MlpSettings& settings) {
  if (!builder.mesh().is_divided()) {
    return 1;
  }
  const Shape shape = {settings.width, settings.inner_width};
  return input_unit(builder.at("down_proj").weight("weight", shape, Sharding::replicated()),
                    builder.mesh().in_stage());
}

LinearSettings projections(const Builder& builder, const MlpSettings& settings) {
  const Activation activation = settings.activation.value_or(Activation{});
  return {
      .modules =
          activation.gated() ? settings.gate_up_modules : std::vector<std::string>{"up_proj"},
      .inputs = settings.width,
      .outputs = std::vector(activation.projections(), settings.inner_width),
      .sharding = Sharding::by_outputs(inner_unit(builder, settings)),
      .bias = settings.bias,
      .gate = settings.activation ? Gate::kNone : settings.gate,
  };
}

}  // namespace

Mlp::Mlp(const Builder& builder, const MlpSettings& settings)
    : gate_up_proj_(builder, projections(builder, settings)),
      activation_(settings.activation ? builder.bind_activation(*settings.activation) : nullptr),
      down_proj_(builder, {.modules = {"down_proj"},
                           .inputs = settings.inner_width,
                           .outputs = {settings.width},
                           .sharding = Sharding::by_inputs(inner_unit(builder, settings)),
                           .bias = settings.bias}),
      inner_width_(down_proj_.inputs()) {
  if (!activation_) {
    gate_up_proj_.feed_only(down_proj_);
  }
}

PendingProduct Mlp::operator()(Step& step, const Normed& input) const {
  const Tensor projected = gate_up_proj_(step, input);
  if (!activation_) {
    return down_proj_.deferred(projected);
  }
  const Tensor inner = step.activations(inner_width_);
  step.run(*activation_, projected, inner);
  return down_proj_.deferred(inner);
}

}  // namespace sapwood
