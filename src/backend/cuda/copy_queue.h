// A stream for cache pages, beside the one for steps.
#pragma once

#include <memory>

#include "backend/cuda/device.h"
#include "ops/copy_queue.h"

namespace sapwood::cuda {

std::unique_ptr<CopyQueue> make_copy_queue(const Device& device, CopyMethod method);

}  // namespace sapwood::cuda
