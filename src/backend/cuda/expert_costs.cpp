// Times are in microseconds on an H100. Other GPUs are slower, but in about the same proportions.
#include "backend/cuda/expert_costs.h"

#include <algorithm>
#include <cmath>

#include "base/arithmetic.h"

namespace sapwood::cuda {
namespace {

constexpr double kBytesPerMicrosecond = 3e6;
constexpr double kSortingMicroseconds = 12;  // the three more launches of a grouped product

// A multiprocessor's time for 64 input columns of one tile.
struct Kernel {
  TileSize size;
  double full_microseconds;
  double sparse_microseconds;  // if at most half of its rows are in use
};

constexpr Kernel kSmall{kSmallTile, 0.22, 0.2};
constexpr Kernel kLarge{kLargeTile, 0.7, 0.5};
constexpr Kernel kHopper{kHopperTile, 0.6, 0.35};

double read_microseconds(const ExpertProduct& product) {
  return 2.0 * product.expert_rows() * product.inputs() / kBytesPerMicrosecond;
}

// How many different experts the tokens can be expected to choose.
double experts_in_use(const ExpertLayer& layer, int tokens) {
  const double missed = 1 - static_cast<double>(layer.slots) / layer.experts;
  return layer.experts * (1 - std::pow(missed, tokens));
}

double grouped_microseconds(const Queue& queue, const ExpertLayer& layer, int tokens,
                            const Kernel& kernel) {
  const double experts = experts_in_use(layer, tokens);
  const double pairs = static_cast<double>(tokens) * layer.slots;
  // An expert's last tile is half full on average.
  const double row_tiles = std::max(experts, pairs / kernel.size.rows + experts / 2);
  const bool sparse = pairs / experts <= kernel.size.rows / 2.0;
  const double step = sparse ? kernel.sparse_microseconds : kernel.full_microseconds;
  double total = kSortingMicroseconds;
  for (const ExpertProduct& product : {layer.up, layer.down}) {
    const int column_tiles = ceil_div(product.outputs, kernel.size.outputs(product));
    const double waves = std::ceil(row_tiles * column_tiles / queue.multiprocessors);
    total += std::max(experts * read_microseconds(product),
                      waves * ceil_div(product.inputs(), 64) * step);
  }
  return total;
}

}  // namespace

std::optional<TileSize> choose_tile(const Queue& queue, const ExpertLayer& layer, int tokens) {
  const Kernel& large = queue.generation == 9 ? kHopper : kLarge;
  const double small_time = grouped_microseconds(queue, layer, tokens, kSmall);
  const double large_time = grouped_microseconds(queue, layer, tokens, large);
  const double gemv_time =
      tokens * layer.slots * (read_microseconds(layer.up) + read_microseconds(layer.down));
  if (gemv_time <= std::min(small_time, large_time) && expert_gemv_fits(queue, layer, tokens)) {
    return std::nullopt;
  }
  return small_time < large_time ? kSmall.size : large.size;
}

}  // namespace sapwood::cuda
