// Picks the kernels for a layer of experts from the token count, which is all that the host knows.
#pragma once

#include <optional>

#include "backend/cuda/kernels/moe.h"

namespace sapwood::cuda {

// The tile size that should be fastest if tokens spread evenly, or none if `expert_gemv` is faster.
std::optional<TileSize> choose_tile(const Queue& queue, const ExpertLayer& layer, int tokens);

}  // namespace sapwood::cuda
