// The pass between the two products of open experts.
#pragma once

#include "backend/cuda/kernels/queue.h"
#include "ops/open_experts.h"

namespace sapwood::cuda {

struct PairActivation {
  Activation activation;
  ExpertOpening opening;
  const int32_t* pair_rows = nullptr;  // [pairs] of the next two; negative if it has none
  int slots = 0;
  Tensor projected;  // bfloat16 [pairs, projections * inner_width]
  Tensor inner;      // bfloat16 [pairs, inner_width]
};

void activate_pairs(const Queue& queue, const PairActivation& job);

}  // namespace sapwood::cuda
