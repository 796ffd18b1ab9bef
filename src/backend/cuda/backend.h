// The CUDA back end. This header needs no CUDA, and a build without it has the same functions.
#pragma once

#include <memory>

#include "base/error.h"
#include "ops/backend.h"

namespace sapwood::cuda {

// Whether the device can be used, or why not.
Status probe(int device_index);

std::unique_ptr<Backend> make_backend(const BackendOptions& options);

}  // namespace sapwood::cuda
