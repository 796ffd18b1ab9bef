// The reference back end: scalar, slow and obviously right. The others are tested against it.
#pragma once

#include <memory>

#include "ops/backend.h"

namespace sapwood::ref {

std::unique_ptr<Backend> make_backend(const BackendOptions& options);

}  // namespace sapwood::ref
