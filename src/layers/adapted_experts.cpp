#include "layers/adapted_experts.h"

#include <utility>

#include "base/strings.h"
#include "layers/ferry.h"
#include "ops/open_experts.h"

namespace sapwood {
namespace {

using Kind = LowRankSite::Kind;

// The projections of one expert or of many, in the order of their terms.
struct ExpertProjections {
  void add(const std::string& expert, int inner_width, Portion inner,
           Projection::Stacked stacked = {}) {
    const auto place = [&](const char* module, int part, int parts) {
      Projection::Stacked own = stacked;
      own.module = stacked.members > 0 ? format("experts.{}", module) : "";
      own.part = part;
      own.parts = parts;
      return own;
    };
    const int parts = settings.activation.projections();
    for (int part = 0; part < parts; ++part) {
      up.push_back({.module = expert + (part + 1 < parts ? ".gate_proj" : ".up_proj"),
                    .inputs = settings.width,
                    .module_outputs = inner_width,
                    .outputs = inner_width,
                    .stacked = place(parts == 2 ? "gate_up_proj" : "up_proj", part, parts),
                    .own_outputs = inner});
    }
    down.push_back({.module = expert + ".down_proj",
                    .inputs = inner_width,
                    .module_outputs = settings.width,
                    .outputs = settings.width,
                    .stacked = place("down_proj", 0, 1),
                    .own_inputs = inner});
  }

  const MoeSettings& settings;
  std::vector<Projection> up{};
  std::vector<Projection> down{};
};

}  // namespace

std::vector<Projection> router_projections(const MoeSettings& settings) {
  const int width = settings.router_width > 0 ? settings.router_width : settings.width;
  const int experts = settings.route.experts;
  std::vector<Projection> parts = {{settings.names.router, width, experts, experts}};
  if (settings.route.shared_gate) {
    parts.push_back({"shared_expert_gate", width, 1, 1});
  }
  return parts;
}

// Tokens that travel to other ranks do not take their adapters along.
bool adapts_routed_experts(const Builder& builder) {
  return !Ferry::serves_experts(builder.mesh()) &&
         builder.adapts(AdaptationOptions::kRoutedExperts);
}

bool adapts_shared_expert(const Builder& builder, const MoeSettings& settings) {
  return settings.shared_width > 0 && builder.adapts(AdaptationOptions::kSharedExperts);
}

AdaptedExperts AdaptedExperts::routed(const Builder& builder, const MoeSettings& settings,
                                      Portion experts, Portion inner) {
  AdaptedExperts adapted;
  if (!adapts_routed_experts(builder)) {
    return adapted;
  }
  const int members = settings.route.experts;
  ExpertProjections all{settings};
  for (int expert = 0; expert < members; ++expert) {
    all.add(format("experts.{}", expert), settings.inner_width,
            expert >= experts.first && expert < experts.end() ? inner : Portion{},
            {.member = expert, .members = members, .interleaved = settings.biased_and_transposed});
  }
  LowRankSite site{.kind = Kind::kExpertsUp, .members = members, .visits = settings.route.chosen};
  adapted.up_ = builder.adapt(std::move(all.up), site);
  site.kind = Kind::kExpertsDown;
  adapted.down_ = builder.adapt(std::move(all.down), site);
  return adapted;
}

AdaptedExperts AdaptedExperts::shared(const Builder& builder, const MoeSettings& settings,
                                      Portion inner) {
  AdaptedExperts adapted;
  if (adapts_shared_expert(builder, settings)) {
    ExpertProjections one{settings};
    one.add(settings.names.shared, settings.shared_width, inner);
    adapted.up_ = builder.adapt(std::move(one.up), {.kind = Kind::kExpertsUp});
    adapted.down_ = builder.adapt(std::move(one.down), {.kind = Kind::kExpertsDown});
  }
  return adapted;
}

std::unique_ptr<ExpertsOp> AdaptedExperts::bind(const Builder& builder, const ExpertsSpec& spec,
                                                std::string label) {
  if (!is_adapted()) {
    return builder.bind_experts(spec, std::move(label));
  }
  std::unique_ptr<OpenExpertsOp> op = builder.bind_open_experts(spec, std::move(label));
  open_ = op.get();
  return op;
}

// It takes the same memory with or without adapters, since the dry run has none.
void AdaptedExperts::run(Step& step, const ExpertsOp& op, const ExpertsArguments& arguments) const {
  if (!is_adapted()) {
    step.run(op, arguments);
    return;
  }
  const int64_t kept_bytes = step.arena().used_bytes();
  const ExpertOpening opening{.terms = step.activations(up_->first_sum(up_->visits)),
                              .inner = step.activations(down_->first_input(down_->visits))};
  if (step.has_adapters() && !step.is_dry_run()) {
    const Routing routing = arguments.routing;
    step.adapt({.site = *up_, .input = arguments.input, .sums = opening.terms, .routing = routing});
    open_->run_open(arguments, opening);
    step.adapt(
        {.site = *down_, .input = opening.inner, .sums = arguments.output, .routing = routing});
  } else {
    step.run(op, arguments);
  }
  step.arena().rewind(kept_bytes);
}

}  // namespace sapwood
