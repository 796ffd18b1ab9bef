// Describes a matrix to Hopper's copy engine.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "format/tensor.h"

namespace sapwood::cuda {

// A copy brings `box_rows` rows of 64 bfloat16 columns, in the 128-byte swizzle that the matrix
// instructions read. What lies outside the matrix arrives as zeros.
CUtensorMap make_tensor_map(const void* data, int64_t rows, int columns, int64_t stride,
                            int box_rows);

inline CUtensorMap make_tensor_map(const Tensor& matrix, int box_rows) {
  return make_tensor_map(matrix.data, matrix.rows, matrix.columns, matrix.stride, box_rows);
}

// The coordinates are dimension, head and row. A copy brings 64 dimensions of one head. Those
// beyond the head arrive as zeros, and are not read.
CUtensorMap make_head_map(const Tensor& rows, int head_size, int box_rows);

// For dense rows of 8-byte words, which a copy leaves in their order.
CUtensorMap make_word_map(const void* data, int64_t rows, int words, int box_rows, int box_words);

}  // namespace sapwood::cuda
