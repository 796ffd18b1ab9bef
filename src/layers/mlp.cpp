#include "layers/mlp.h"

#include "layers/ferry.h"
#include "layers/mixed_formats.h"

namespace sapwood {
namespace {

// Adapters belong to the requests of one attention group, so a network that has them does too.
Builder home_of(const Builder& builder) {
  return builder.is_adaptable() ? builder : builder.for_stage();
}

// Both products cut the inner width at the same places, which the blocks of the second decide.
int inner_unit(const Builder& builder, const MlpSettings& settings) {
  if (!builder.mesh().is_divided()) {
    return 1;
  }
  const Shape shape = {settings.width, settings.inner_width};
  return input_unit(builder.at("down_proj").weight("weight", shape, Sharding::replicated()),
                    home_of(builder).peer());
}

// A product applies a gate only to projections of one format.
std::optional<Activation> separate_activation(const Builder& builder, const MlpSettings& settings) {
  if (settings.activation || settings.gate_up_modules.size() == 1) {
    return settings.activation;
  }
  const auto weight = [&](int part) {
    return builder.at(settings.gate_up_modules[part])
        .weight("weight", {settings.inner_width, settings.width}, Sharding::replicated());
  };
  if (formats_agree(weight(0), weight(1))) {
    return std::nullopt;
  }
  return Activation{settings.gate == Gate::kSilu ? Activation::Kind::kSwiglu
                                                 : Activation::Kind::kGeluTanh};
}

LinearSettings projections(const Builder& builder, const MlpSettings& settings,
                           const std::optional<Activation>& separate) {
  const Activation activation = separate.value_or(Activation{});
  return {
      .modules =
          activation.gated() ? settings.gate_up_modules : std::vector<std::string>{"up_proj"},
      .inputs = settings.width,
      .outputs = std::vector(activation.projections(), settings.inner_width),
      .sharding = Sharding::by_outputs(inner_unit(builder, settings)),
      .bias = settings.bias,
      .gate = separate ? Gate::kNone : settings.gate,
  };
}

}  // namespace

Mlp::Mlp(const Builder& builder, const MlpSettings& settings)
    : Mlp(builder, settings, separate_activation(builder, settings)) {}

Mlp::Mlp(const Builder& builder, const MlpSettings& settings, std::optional<Activation> activation)
    : gate_up_proj_(home_of(builder), projections(builder, settings, activation)),
      activation_(activation ? builder.bind_activation(*activation) : nullptr),
      down_proj_(home_of(builder), {.modules = {"down_proj"},
                                    .inputs = settings.inner_width,
                                    .outputs = {settings.width},
                                    .sharding = Sharding::by_inputs(inner_unit(builder, settings)),
                                    .bias = settings.bias}),
      inner_width_(down_proj_.inputs()) {
  if (!activation_) {
    gate_up_proj_.feed_only(down_proj_);
  }
  if (builder.mesh().attention_groups > 1 && !builder.is_adaptable()) {
    norm_ = builder.bind_norm(settings.width);
    ferry_ = std::make_shared<Ferry>(builder, settings.width);
  }
}

PendingMlp Mlp::operator()(Step& step, const Normed& input) const {
  return {*this, ferry_ ? input.apply(step, *norm_) : inner_rows(step, input)};
}

Tensor Mlp::inner_rows(Step& step, const Normed& input) const {
  const auto allocate = [&](int columns) { return step.activations(input.rows.rows, columns); };
  const Tensor projected = allocate(gate_up_proj_.outputs());
  gate_up_proj_.write(step, input, projected);
  if (!activation_) {
    return projected;
  }
  const Tensor inner = allocate(inner_width_);
  step.run(*activation_, projected, inner);
  return inner;
}

void PendingMlp::finish(Step& step, Tensor output, bool accumulate) const {
  const Linear& down = mlp_.down_proj_;
  if (!mlp_.ferry_) {
    down.deferred(rows_).finish(step, output, accumulate);
    return;
  }
  const auto work = [&](const RoutedTokens& tokens, Tensor answers) {
    down.deferred(mlp_.inner_rows(step, {tokens.rows})).finish(step, answers, false);
  };
  mlp_.ferry_->deliver(step, {rows_}, work, output, accumulate);
}

}  // namespace sapwood
