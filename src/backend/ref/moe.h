// The reference ops for mixtures of experts, and the formulas that the CPU back end shares.
#pragma once

#include <memory>

#include "ops/backend.h"
#include "ops/moe.h"
#include "ops/open_experts.h"

namespace sapwood::ref {

// `input` holds the projections side by side, and may be `output`.
void activate_row(const Activation& activation, const float* input, int width, float* output);
// The same in place, for the projections of pair token * slots + slot.
void activate_pair(const Activation& activation, const ExpertOpening& opening, int slots, int pair,
                   float* values, int width);
void route_token(const RouteSpec& spec, Tensor logits, int token, Routing routing);

std::unique_ptr<ActivationOp> make_activation(const Activation& activation);
std::unique_ptr<RouteOp> make_route(const RouteSpec& spec);
// Built from the products of `backend`.
std::unique_ptr<OpenExpertsOp> make_experts(Backend& backend, const ExpertsSpec& spec);

}  // namespace sapwood::ref
