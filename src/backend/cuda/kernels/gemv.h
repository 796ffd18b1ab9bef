// A whole linear layer, from norm to residual sum, in one launch, for a few rows of input.
#pragma once

#include "backend/cuda/kernels/product.h"
#include "backend/cuda/kernels/queue.h"

namespace sapwood::cuda {

// The most input rows of this width that `gemv` takes.
int gemv_max_rows(const Queue& queue, int inputs);

void gemv(const Queue& queue, const Product& product);

}  // namespace sapwood::cuda
