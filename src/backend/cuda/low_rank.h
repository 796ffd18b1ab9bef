// The GPU's op for adapters.
#pragma once

#include <memory>

#include "backend/cuda/context.h"
#include "ops/low_rank.h"

namespace sapwood::cuda {

std::unique_ptr<LowRankOp> bind_low_rank(Context& context, const LowRankSpec& spec);

}  // namespace sapwood::cuda
