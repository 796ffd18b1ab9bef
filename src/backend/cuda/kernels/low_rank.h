// The kernels of LowRankOp. Inputs and the starts of parts are multiples of 8.
#pragma once

#include "backend/cuda/kernels/queue.h"
#include "base/arithmetic.h"
#include "ops/low_rank.h"

namespace sapwood::cuda {

// Tokens that have the same adapter, or none.
struct TokenTile {
  static constexpr int kTokens = 16;

  int32_t adapter;
  int32_t tokens[kTokens];  // padded with -1
};

struct LowRankWork {
  static constexpr int kSplitInputs = 1024;
  static constexpr int kBlockSums = TokenTile::kTokens * LowRankTerm::kRankStep;

  int adapters = 0;
  int rank_steps = 0;  // of the largest rank
  TokenTile* tiles = nullptr;
  float* shrunk = nullptr;  // [tiles, splits, rank_steps, parts, kBlockSums]

  // Enough for any mix of adapters.
  constexpr int tile_count(int tokens) const {
    const int groups = adapters < tokens ? adapters + 1 : tokens;
    return groups + (tokens - groups) / TokenTile::kTokens;
  }
  static constexpr int splits(const LowRankSite& site) {
    return ceil_div(site.inputs, kSplitInputs);
  }
  constexpr int64_t tile_sums(const LowRankSite& site) const {
    return int64_t{splits(site)} * rank_steps * site.parts * kBlockSums;
  }
};

void tile_by_adapter(const Queue& queue, const Batch& batch, const AdapterBank& bank,
                     const LowRankWork& work);
void add_low_rank(const Queue& queue, const LowRankArguments& arguments, const LowRankWork& work);

}  // namespace sapwood::cuda
