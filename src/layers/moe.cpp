#include "layers/moe.h"

#include <utility>

#include "base/strings.h"
#include "layers/expert_weights.h"
#include "layers/ferry.h"
#include "layers/mixed_experts.h"

namespace sapwood {
namespace {

const float* load_router_vector(const Builder& builder, const MoeSettings& settings,
                                std::string_view name) {
  const Builder router = builder.at(settings.names.router);
  return builder.load(
      router.weight(name, {settings.route.experts}, Sharding::replicated()).to_floats());
}

RouteSpec load_route(const Builder& builder, const MoeSettings& settings, int shared) {
  RouteSpec spec = settings.route;
  spec.shared = shared;
  SAPWOOD_CHECK(spec.slots() <= RouteSpec::kMaxSlots);
  if (settings.correction_bias) {
    spec.bias = load_router_vector(builder, settings, "e_score_correction_bias");
  }
  return spec;
}

// The shared expert's gate is one more row of the router.
std::unique_ptr<LinearOp> bind_router(const Builder& builder, const MoeSettings& settings) {
  const int width = settings.router_width > 0 ? settings.router_width : settings.width;
  const auto rows_of = [&](std::string_view module, int rows) {
    return builder.at(module).weight("weight", {rows, width}, Sharding::replicated());
  };
  MatrixSpec matrix{{rows_of(settings.names.router, settings.route.experts)}};
  if (settings.route.shared_gate) {
    matrix.parts.push_back(rows_of("shared_expert_gate", 1));
  }
  const float* bias =
      settings.biased_and_transposed ? load_router_vector(builder, settings, "bias") : nullptr;
  return builder.bind_linear({builder.load(matrix), bias, builder.limits().step_tokens},
                             format("router {} -> {}", width, matrix.rows()));
}

std::unique_ptr<ExpertsOp> bind_experts(const Builder& builder, const MoeSettings& settings,
                                        AdaptedExperts& adapted, std::vector<ExpertWeights> experts,
                                        int slots, Portion routed = {}, Portion inner = {}) {
  const int64_t inner_width = experts.front().down.columns();
  const bool biased = settings.biased_and_transposed;
  const bool is_partial = routed.count > 0 && Ferry::leaves_gaps(builder.mesh());
  SAPWOOD_CHECK(!biased || (settings.shared_width == 0 && settings.activation.gated()));
  return adapted.bind(
      builder,
      {
          .experts = std::move(experts),
          .activation = settings.activation,
          .projection_bias =
              biased ? load_projection_bias(builder, settings, routed, inner) : nullptr,
          .down_bias = biased ? load_down_bias(builder, settings, routed) : nullptr,
          .slots = slots,
          .max_tokens = builder.limits().step_tokens,
          .first_expert = routed.first,
          .layer_experts = is_partial ? settings.route.experts : 0,
      },
      format("{} experts {} -> {} -> {}", slots, settings.width, inner_width, settings.width));
}

}  // namespace

void PendingExperts::finish(Step& step, Tensor output, bool accumulate) const {
  const ExpertsOp& experts = *moe_.experts_;
  if (moe_.ferry_) {
    const auto work = [&](const RoutedTokens& tokens, Tensor answers) {
      step.run(experts, ExpertsArguments{tokens.rows, {}, tokens.routing, answers});
    };
    moe_.ferry_->deliver(step, {input_.rows, routing_}, work, output, accumulate);
  } else {
    moe_.adapted_experts_.run(step, experts,
                              {input_.rows, input_.norm, routing_, output, accumulate});
  }
  if (moe_.shared_) {
    moe_.adapted_shared_.run(step, *moe_.shared_,
                             {input_.rows, input_.norm, shared_routing_, output, true});
  }
}

Moe::Moe(const Builder& builder, const MoeSettings& settings) {
  const Mesh& mesh = builder.mesh();
  auto [together, apart, routed, inner, input_code, shared_inner] = find_experts(builder, settings);
  route_spec_ = load_route(builder, settings, static_cast<int>(together.size()) - routed.count);
  router_ = bind_router(builder, settings);
  adapted_router_ = {builder, router_projections(settings)};
  adapted_experts_ = AdaptedExperts::routed(builder, settings, routed, inner);
  adapted_shared_ = AdaptedExperts::shared(builder, settings, shared_inner);
  route_ = builder.bind_route(route_spec_,
                              format("route to {} of {}", route_spec_.chosen, route_spec_.experts));
  const bool is_mixed = are_mixed(together);
  experts_ = bind_experts(builder.for_stage(), settings, adapted_experts_, std::move(together),
                          route_spec_.slots(), routed, inner);
  const bool tokens_travel = Ferry::serves_experts(mesh);
  if (tokens_travel) {
    ferry_ = std::make_shared<Ferry>(builder, settings.width, route_spec_,
                                     mesh.traffic.quantizes_tokens ? input_code : Element::kNone);
  }
  if (tokens_travel || is_mixed || !apart.empty() || adapted_experts_.is_adapted()) {
    norm_ = builder.bind_norm(settings.width);
  }
  if (!apart.empty()) {
    // Its gate is the last logit. With no gate, the softmax of that one logit gives the weight 1.
    const auto score =
        route_spec_.shared_gate ? RouteSpec::Score::kSigmoid : RouteSpec::Score::kSoftmax;
    shared_route_ = builder.bind_route({.experts = 1, .chosen = 1, .score = score}, "shared route");
    shared_ = bind_experts(builder, settings, adapted_shared_, std::move(apart), 1);
  }
}

PendingExperts Moe::operator()(Step& step, const Normed& input, const Normed& rows) const {
  const Tensor logits = step.floats(route_spec_.logits());
  const auto route = [&](const RouteOp& op, Tensor own_logits, int slots) {
    const int64_t pairs = int64_t{logits.rows} * slots;
    const Routing routing{step.arena().allocate<int32_t>(pairs),
                          step.arena().allocate<float>(pairs)};
    step.run(op, own_logits, routing);
    return routing;
  };
  adapted_router_.run(step, *router_, {.input = input.rows, .norm = input.norm, .output = logits});
  const Routing routing = route(*route_, logits, route_spec_.slots());
  // Tokens travel normed. And the routed experts add to the rows that a shared one would normalize.
  const Normed kept = norm_ ? Normed{rows.apply(step, *norm_)} : rows;
  if (!shared_) {
    return {*this, kept, routing};
  }
  return {*this, kept, routing,
          route(*shared_route_, logits.column_range(logits.columns - 1, 1), 1)};
}

}  // namespace sapwood
