// Times are in microseconds on an H100. Other GPUs are slower, but in about the same proportions.
#include "backend/cuda/expert_costs.h"

#include <algorithm>
#include <cmath>

#include "backend/cuda/kernels/ordered_gemv.h"
#include "base/arithmetic.h"
#include "base/strings.h"

namespace sapwood::cuda {
namespace {

constexpr double kBytesPerMicrosecond = 3e6;
constexpr double kSortingMicroseconds = 12;  // the three more launches of a grouped product

// A multiprocessor's time for 64 input columns of one tile.
struct TileCost {
  TileSize size;
  double full_microseconds;
  double sparse_microseconds;  // if at most half of its rows are in use
};

constexpr TileCost kSmall{kSmallTile, 0.22, 0.2};
constexpr TileCost kLarge{kLargeTile, 0.7, 0.5};
constexpr TileCost kHopper{kHopperTile, 0.6, 0.35};

double read_microseconds(const ExpertProduct& product) {
  return 2.0 * product.expert_rows() * product.inputs() / kBytesPerMicrosecond;
}

double grouped_microseconds(const Queue& queue, const ExpertLayer& layer, int tokens,
                            const TileCost& tile) {
  const double experts = experts_in_use(layer.held, layer.slots, tokens);
  const double pairs =
      static_cast<double>(tokens) * layer.slots * layer.held.count / layer.held.choices();
  // An expert's last tile is half full on average.
  const double row_tiles = std::max(experts, pairs / tile.size.rows + experts / 2);
  const bool sparse = pairs / experts <= tile.size.rows / 2.0;
  const double step = sparse ? tile.sparse_microseconds : tile.full_microseconds;
  double total = kSortingMicroseconds;
  for (const ExpertProduct& product : {layer.up, layer.down}) {
    const int column_tiles = ceil_div(product.outputs, tile.size.outputs(product));
    const double waves = std::ceil(row_tiles * column_tiles / queue.multiprocessors);
    total += std::max(experts * read_microseconds(product),
                      waves * ceil_div(product.inputs(), 64) * step);
  }
  return total;
}

bool can_use_gemv(const Queue& queue, const ExpertLayer& layer, int tokens) {
  return !layer.held.is_partial() && expert_gemv_fits(queue, layer, tokens);
}

double gemv_microseconds(const ExpertLayer& layer, int tokens) {
  return tokens * layer.slots * (read_microseconds(layer.up) + read_microseconds(layer.down));
}

ExpertKernel cheapest_kernel(const Queue& queue, const ExpertLayer& layer, int tokens) {
  const TileCost& large = queue.generation == 9 ? kHopper : kLarge;
  const double small_time = grouped_microseconds(queue, layer, tokens, kSmall);
  const double large_time = grouped_microseconds(queue, layer, tokens, large);
  if (gemv_microseconds(layer, tokens) <= std::min(small_time, large_time) &&
      can_use_gemv(queue, layer, tokens)) {
    return std::nullopt;
  }
  return small_time < large_time ? kSmall.size : large.size;
}

}  // namespace

std::string expert_kernel_name(ExpertKernel kernel) {
  return kernel ? sapwood::format("{}x{}", kernel->rows, kernel->weight_rows) : "gemv";
}

// The kernels sum in different orders, so a deterministic back end has only one tile, and a GEMV
// that agrees with it.
std::vector<ExpertKernel> usable_expert_kernels(const Context& context, const ExpertLayer& layer,
                                                int tokens) {
  const Queue& queue = context.queue();
  if (context.options.deterministic) {
    if (!layer.held.is_partial() && ordered_expert_gemv_fits(queue, layer, tokens) &&
        gemv_microseconds(layer, tokens) <= grouped_microseconds(queue, layer, tokens, kHopper)) {
      return {std::nullopt};
    }
    return {queue.generation == 9 ? kHopperTile : kLargeTile};
  }
  std::vector<ExpertKernel> kernels = {kSmallTile, kLargeTile};
  if (queue.generation == 9) {
    kernels.emplace_back(kHopperTile);
  }
  if (can_use_gemv(queue, layer, tokens)) {
    kernels.emplace_back();
  }
  const ExpertKernel cheapest = cheapest_kernel(queue, layer, tokens);
  std::ranges::stable_partition(kernels, [&](ExpertKernel kernel) { return kernel == cheapest; });
  return kernels;
}

double experts_in_use(const HeldExperts& held, int slots, int tokens) {
  const double missed = 1 - static_cast<double>(slots) / held.choices();
  return held.count * (1 - std::pow(missed, tokens));
}

}  // namespace sapwood::cuda
