// The CUDA ops for tokens that travel to other ranks.
#pragma once

#include <memory>

#include "backend/cuda/context.h"
#include "ops/parcels.h"

namespace sapwood::cuda {

std::unique_ptr<ParcelOps> bind_parcels(Context& context, const ParcelSpec& spec);

}  // namespace sapwood::cuda
