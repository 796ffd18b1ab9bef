// The CPU's op for adapters.
#pragma once

#include <memory>

#include "backend/cpu/ops.h"
#include "ops/low_rank.h"

namespace sapwood::cpu {

std::unique_ptr<LowRankOp> make_low_rank(Workers& workers, const LowRankSpec& spec, int max_tokens);

// Adds `scale` times the product of `count` rows of `width` floats and a vector to `sums`. The rows
// are padded to a multiple of kLowRankRows.
inline constexpr int kLowRankRows = 8;
void add_row_products(const float* rows, int count, const float* vector, int width, float scale,
                      float* sums);

void apply_gate(Gate gate, const float* gates, const float* ups, int count, float* output);

}  // namespace sapwood::cpu
