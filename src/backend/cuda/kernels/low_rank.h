// The kernels of LowRankOp. Inputs are multiples of 8.
#pragma once

#include <algorithm>

#include "backend/cuda/kernels/queue.h"
#include "base/arithmetic.h"
#include "ops/low_rank.h"

namespace sapwood::cuda {

// Items that have the same member of the same adapter, or no adapter. An item is a row, or at a
// routed site row * visits + visit.
struct ItemTile {
  static constexpr int kItems = 16;

  int32_t adapter;
  int32_t member;
  int32_t items[kItems];  // padded with -1
};

// How the items of a site are dealt into tiles.
struct ItemTiling {
  constexpr ItemTiling(const LowRankSite& site, int rows, int adapters)
      : visits(site.is_routed() ? site.visits : 1),
        members(site.is_routed() ? site.members : 1),
        items(rows * visits),
        groups(1 + adapters * members),
        uses(site.kind == LowRankSite::Kind::kHeads ? site.visits : 1) {}

  // Enough for any mix of adapters.
  constexpr int tiles() const {
    const int begun = std::min(groups, items);
    return begun + (items - begun) / ItemTile::kItems;
  }

  int visits;
  int members;
  int items;
  int groups;
  int uses;  // of each tile: once for each head
};

struct LowRankWork {
  static constexpr int kSplitInputs = 1024;
  static constexpr int kBlockSums = ItemTile::kItems * LowRankTerm::kRankStep;

  static constexpr int splits(const LowRankSite& site) {
    return site.kind == LowRankSite::Kind::kTable ? 1 : ceil_div(site.inputs, kSplitInputs);
  }
  constexpr int64_t tile_sums(const LowRankSite& site) const {
    return int64_t{splits(site)} * rank_steps * site.parts * kBlockSums;
  }

  int adapters = 0;
  int rank_steps = 0;  // of the largest rank
  ItemTile* tiles = nullptr;
  int32_t* places = nullptr;   // [groups]
  float* shrunk = nullptr;     // [tiles * uses, splits, rank_steps, parts, kBlockSums]
  void* pair_terms = nullptr;  // bfloat16 [items, outputs] for the second product of experts
};

// Of the site, only the kind and the numbers of members and visits matter to the first.
void tile_items(const Queue& queue, const LowRankArguments& arguments, const LowRankWork& work);
void shrink(const Queue& queue, const LowRankArguments& arguments, const LowRankWork& work);
void expand(const Queue& queue, const LowRankArguments& arguments, const LowRankWork& work);

}  // namespace sapwood::cuda
