// Products whose every output has the same bits whatever other rows the input has. Hopper only.
#pragma once

#include "backend/cuda/kernels/product.h"
#include "backend/cuda/kernels/queue.h"

namespace sapwood::cuda {

// Whether it is also the fastest, where order does not matter.
bool ordered_product_wins(const Queue& queue, const Product& product);

// The input is bfloat16, and has had its norm.
void ordered_product(const Queue& queue, const Product& product);

}  // namespace sapwood::cuda
