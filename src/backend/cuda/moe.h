// A layer's experts in bfloat16.
#pragma once

#include <memory>

#include "backend/cuda/context.h"
#include "ops/moe.h"

namespace sapwood::cuda {

std::unique_ptr<ExpertsOp> bind_experts(Context& context, const ExpertsSpec& spec);

}  // namespace sapwood::cuda
