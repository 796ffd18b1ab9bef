// Kernels move rows in vectors of 16 bytes, so binding refuses any other width.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/error.h"

namespace sapwood::cuda {

inline void require_vector_width(int64_t width, std::string_view what) {
  if (width % 8 != 0) {
    throw StartupError("the CUDA back end needs a multiple of 8 for {}, not {}; try --device cpu",
                       what, width);
  }
}

}  // namespace sapwood::cuda
