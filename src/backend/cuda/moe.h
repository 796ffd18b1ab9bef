// The CUDA ops for mixtures of experts.
#pragma once

#include <memory>

#include "backend/cuda/context.h"
#include "ops/moe.h"

namespace sapwood::cuda {

std::unique_ptr<ActivationOp> bind_activation(Context& context, const Activation& activation);
std::unique_ptr<RouteOp> bind_route(Context& context, const RouteSpec& spec);
std::unique_ptr<ExpertsOp> bind_experts(Context& context, const ExpertsSpec& spec);

}  // namespace sapwood::cuda
