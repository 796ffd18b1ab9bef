// Binds the merge of stripes to its kernels.
#pragma once

#include "backend/cuda/context.h"

namespace sapwood::cuda {

std::unique_ptr<MergeOp> bind_merge(Context& context);

}  // namespace sapwood::cuda
