// The CPU's ops for mixtures of experts.
#pragma once

#include <memory>

#include "backend/cpu/ops.h"
#include "ops/moe.h"
#include "ops/open_experts.h"

namespace sapwood::cpu {

std::unique_ptr<ActivationOp> make_activation(Workers& workers, const Activation& activation);
std::unique_ptr<RouteOp> make_route(Workers& workers, const RouteSpec& spec);
// `backend` loads the matrices.
std::unique_ptr<OpenExpertsOp> make_experts(Backend& backend, Workers& workers,
                                            const ExpertsSpec& spec, bool is_open);

}  // namespace sapwood::cpu
