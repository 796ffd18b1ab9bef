// Few rows at the speed of the GEMV kernels, with the bits that Hopper's kernels for many rows
// give.
#pragma once

#include "backend/cuda/kernels/moe.h"
#include "backend/cuda/kernels/product.h"
#include "backend/cuda/kernels/queue.h"

namespace sapwood::cuda {

// As `normalize` and then `ordered_product`. It takes no rows at all of some widths.
int ordered_gemv_max_rows(const Queue& queue, int inputs);
void ordered_gemv(const Queue& queue, const Product& product);

// As `expert_gemv`, with the bits of `dispatch`, `hopper_grouped_gemm` and `combine`.
bool ordered_expert_gemv_fits(const Queue& queue, const ExpertLayer& layer, int tokens);
void ordered_expert_gemv(const Queue& queue, const ExpertLayer& layer,
                         const ExpertsArguments& arguments, Tensor inner);

}  // namespace sapwood::cuda
