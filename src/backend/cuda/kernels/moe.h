// The kernels of a mixture of experts. A pair is a token and one of its experts, and is numbered
// token * slots + slot. All widths are multiples of 8.
#pragma once

#include "backend/cuda/kernels/queue.h"
#include "ops/moe.h"

namespace sapwood::cuda {

// Each is described by the op of the same name.
void activate(const Queue& queue, const Activation& activation, Tensor input, Tensor output);
void route(const Queue& queue, const RouteSpec& spec, Tensor logits, Routing routing);

// One of the two products, for all experts.
struct ExpertProduct {
  Tensor weights;               // bfloat16 [experts * projections * outputs, inputs]
  const float* bias = nullptr;  // for each row of `weights`
  int outputs = 0;
  bool activates = false;
  Activation activation;

  constexpr int inputs() const { return weights.columns; }
  constexpr bool gated() const { return activates && activation.gated(); }
  constexpr int expert_rows() const { return gated() ? 2 * outputs : outputs; }
};

struct ExpertLayer {
  ExpertProduct up;
  ExpertProduct down;
  HeldExperts held;
  int slots = 0;
};

// The whole op in two launches, reading an expert once for each token that has it. The op must hold
// them all. `inner` is room for bfloat16 [pairs, inner width].
bool expert_gemv_fits(const Queue& queue, const ExpertLayer& layer, int tokens);
void expert_gemv(const Queue& queue, const ExpertLayer& layer, const ExpertsArguments& arguments,
                 Tensor inner);

// Sorted rows that belong to one expert.
struct alignas(16) RowTile {
  int32_t expert;
  int32_t first_row;
  int32_t rows;
};

// Pairs in rows of their own, those of an expert side by side. The order varies from run to run,
// but no result depends on it.
struct SortedPairs {
  int32_t* rows = nullptr;  // [pairs] kNoExpert for one whose expert is not held
  RowTile* tiles = nullptr;
  int32_t* tile_count = nullptr;
  int pairs = 0;
  HeldExperts held;
  int tile_rows = 0;  // at most

  constexpr int max_tiles() const {
    return (pairs < held.count ? pairs : held.count) + pairs / tile_rows;
  }
};

void sort_pairs(const Queue& queue, Routing routing, const SortedPairs& sorted);
// Copies each token's input, after its norm, to the rows of its pairs.
void dispatch(const Queue& queue, const ExpertsArguments& arguments, const SortedPairs& sorted,
              Tensor rows);
// Sums the rows of each token's pairs, by weight, into its output.
void combine(const Queue& queue, const ExpertsArguments& arguments, const SortedPairs& sorted,
             Tensor rows);

// Multiplies each tile of sorted rows by its expert.
struct GroupedProduct : ExpertProduct {
  SortedPairs sorted;
  Tensor input;   // bfloat16 [pairs, inputs]
  Tensor output;  // bfloat16 [pairs, outputs]
};

// What one block computes at a time. Each size has a kernel.
struct TileSize {
  int rows = 0;
  int weight_rows = 0;

  // With a gate, half of the weight rows are gates, and half are the matching up rows.
  constexpr int outputs(const ExpertProduct& product) const {
    return product.gated() ? weight_rows / 2 : weight_rows;
  }
  bool operator==(const TileSize&) const = default;
};

inline constexpr TileSize kSmallTile{32, 64};
inline constexpr TileSize kLargeTile{128, 128};
inline constexpr TileSize kHopperTile{128, 256};

void grouped_gemm(const Queue& queue, const GroupedProduct& product, TileSize size);
void hopper_grouped_gemm(const Queue& queue, const GroupedProduct& product);

}  // namespace sapwood::cuda
