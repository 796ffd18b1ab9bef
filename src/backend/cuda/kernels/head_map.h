// Describes rows of heads to Hopper's copy engine.
#pragma once

#include "backend/cuda/kernels/tensor_map.h"
#include "format/tensor.h"

namespace sapwood::cuda {

// Its coordinates are dimension, head and row. A copy brings 64 dimensions of one head, as a panel.
// Those beyond the head arrive as zeros, and are not read.
CUtensorMap make_head_map(const Tensor& rows, int head_size, int box_rows);

}  // namespace sapwood::cuda
