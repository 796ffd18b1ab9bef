// The cost model of a layer of experts in bfloat16. It assumes that tokens spread evenly.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backend/cuda/context.h"
#include "backend/cuda/kernels/moe.h"

namespace sapwood::cuda {

// The tile of a grouped product, or none for a GEMV.
using ExpertKernel = std::optional<TileSize>;

std::string expert_kernel_name(ExpertKernel kernel);

// Those that can run so many tokens, the one that should be fastest first.
std::vector<ExpertKernel> usable_expert_kernels(const Context& context, const ExpertLayer& layer,
                                                int tokens);

// How many different ones of the held experts the tokens can be expected to choose.
double experts_in_use(const HeldExperts& held, int slots, int tokens);

}  // namespace sapwood::cuda
