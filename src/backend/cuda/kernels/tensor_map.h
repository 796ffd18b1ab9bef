// Describes a bfloat16 matrix to Hopper's copy engine.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace sapwood::cuda {

// A copy brings `box_rows` rows of 64 columns, in the 128-byte swizzle that the matrix instructions
// read. What lies outside the matrix arrives as zeros.
CUtensorMap make_tensor_map(const void* data, int64_t rows, int columns, int64_t stride,
                            int box_rows);

}  // namespace sapwood::cuda
