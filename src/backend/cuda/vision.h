// Binds the tasks of images to their kernel.
#pragma once

#include "backend/cuda/context.h"
#include "ops/vision.h"

namespace sapwood::cuda {

std::unique_ptr<VisionOp> bind_vision(Context& context);

}  // namespace sapwood::cuda
