#include "layers/moe.h"

#include "base/strings.h"
#include "layers/expert_weights.h"

namespace sapwood {
namespace {

const float* load_router_vector(const Builder& builder, const MoeSettings& settings,
                                std::string_view name) {
  const Builder router = builder.at(settings.names.router);
  return builder.load(
      router.weight(name, {settings.route.experts}, Sharding::replicated()).to_floats());
}

RouteSpec load_route(const Builder& builder, const MoeSettings& settings) {
  RouteSpec spec = settings.route;
  spec.shared = settings.shared_parts();
  SAPWOOD_CHECK(spec.slots() <= RouteSpec::kMaxSlots);
  if (settings.correction_bias) {
    spec.bias = load_router_vector(builder, settings, "e_score_correction_bias");
  }
  return spec;
}

// The shared expert's gate is one more row of the router.
std::unique_ptr<LinearOp> bind_router(const Builder& builder, const MoeSettings& settings) {
  const auto rows_of = [&](std::string_view module, int rows) {
    return builder.at(module).weight("weight", {rows, settings.width}, Sharding::replicated());
  };
  MatrixSpec matrix{{rows_of(settings.names.router, settings.route.experts)}};
  if (settings.route.shared_gate) {
    matrix.parts.push_back(rows_of("shared_expert_gate", 1));
  }
  const float* bias =
      settings.biased_and_transposed ? load_router_vector(builder, settings, "bias") : nullptr;
  return builder.bind_linear({builder.load(matrix), bias, builder.limits().step_tokens},
                             format("router {} -> {}", settings.width, matrix.rows()));
}

std::unique_ptr<ExpertsOp> bind_experts(const Builder& builder, const MoeSettings& settings,
                                        int slots) {
  const bool biased = settings.biased_and_transposed;
  SAPWOOD_CHECK(!biased || (settings.shared_width == 0 && settings.activation.gated()));
  return builder.bind_experts(
      {
          .experts = find_experts(builder, settings),
          .activation = settings.activation,
          .projection_bias = biased ? load_projection_bias(builder, settings) : nullptr,
          .down_bias = biased ? load_down_bias(builder, settings) : nullptr,
          .slots = slots,
          .max_tokens = builder.limits().step_tokens,
      },
      format("{} experts {} -> {} -> {}", slots, settings.width, settings.inner_width,
             settings.width));
}

}  // namespace

void PendingExperts::finish(Step& step, Tensor output, bool accumulate) const {
  step.run(op_, ExpertsArguments{input_.rows, input_.norm, routing_, output, accumulate});
}

Moe::Moe(const Builder& builder, const MoeSettings& settings)
    : route_spec_(load_route(builder, settings)),
      router_(bind_router(builder, settings)),
      route_(builder.bind_route(
          route_spec_, format("route to {} of {}", route_spec_.chosen, route_spec_.experts))),
      experts_(bind_experts(builder, settings, route_spec_.slots())) {}

PendingExperts Moe::operator()(Step& step, const Normed& input) const {
  const Tensor logits = step.floats(route_spec_.logits());
  const int64_t pairs = int64_t{logits.rows} * route_spec_.slots();
  const Routing routing{step.arena().allocate<int32_t>(pairs), step.arena().allocate<float>(pairs)};
  step.run(*router_, LinearArguments{.input = input.rows, .norm = input.norm, .output = logits});
  step.run(*route_, logits, routing);
  return {*experts_, input, routing};
}

}  // namespace sapwood
