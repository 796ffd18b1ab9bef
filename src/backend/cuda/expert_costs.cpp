// Times are in microseconds on an H100. Other GPUs are slower, but in about the same proportions.
#include "backend/cuda/expert_costs.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "backend/cuda/kernels/ordered_gemv.h"
#include "backend/cuda/shipped_tables.h"
#include "base/arithmetic.h"
#include "base/strings.h"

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
  const double missed = 1 - static_cast<double>(layer.slots) / layer.held.choices();
  return layer.held.count * (1 - std::pow(missed, tokens));
}

double grouped_microseconds(const Queue& queue, const ExpertLayer& layer, int tokens,
                            const Kernel& kernel) {
  const double experts = experts_in_use(layer, tokens);
  const double pairs =
      static_cast<double>(tokens) * layer.slots * layer.held.count / layer.held.choices();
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

bool can_use_gemv(const Queue& queue, const ExpertLayer& layer, int tokens) {
  return !layer.held.is_partial() && expert_gemv_fits(queue, layer, tokens);
}

double gemv_microseconds(const ExpertLayer& layer, int tokens) {
  return tokens * layer.slots * (read_microseconds(layer.up) + read_microseconds(layer.down));
}

std::optional<TileSize> cheapest_tile(const Queue& queue, const ExpertLayer& layer, int tokens) {
  const Kernel& large = queue.generation == 9 ? kHopper : kLarge;
  const double small_time = grouped_microseconds(queue, layer, tokens, kSmall);
  const double large_time = grouped_microseconds(queue, layer, tokens, large);
  if (gemv_microseconds(layer, tokens) <= std::min(small_time, large_time) &&
      can_use_gemv(queue, layer, tokens)) {
    return std::nullopt;
  }
  return small_time < large_time ? kSmall.size : large.size;
}

std::string name_of(const std::optional<TileSize>& size) {
  return size ? sapwood::format("{}x{}", size->rows, size->weight_rows) : "gemv";
}

}  // namespace

ExpertShape ExpertShape::of(const ExpertsSpec& spec, std::string weight_format) {
  return {std::move(weight_format),
          static_cast<int>(spec.experts.size()),
          spec.slots,
          spec.width(),
          spec.inner_width(),
          spec.activation.gated(),
          spec.layer_experts};
}

std::string ExpertShape::key() const {
  const std::string part = layer_experts > 0 ? sapwood::format("-from{}", layer_experts) : "";
  return sapwood::format("{}-{}of{}-{}x{}-{}{}", weight_format, slots, experts, width, inner_width,
                         gated ? "gated" : "ungated", part);
}

ExpertTable::ExpertTable(Context& context, const ExpertShape& shape) : key_(shape.key()) {
  if (context.device.only_plans()) {
    return;
  }
  const auto [tuned, is_new] = context.tuned_tables.try_emplace(key_);
  if (is_new) {
    tuned->second = KernelTable::find(context.options.tuning_folder, context.device.name(), key_);
  }
  table_ = tuned->second ? tuned->second : find_shipped_table(context.device.name(), key_);
  if (table_) {
    origin_ = tuned->second ? "tuned" : "shipped";
  }
}

void ExpertTable::force(const std::string& kernel) {
  table_ = KernelTable{.rows = {{1, kernel}}};
}

const std::string* ExpertTable::listed_kernel(int tokens) const {
  return table_ ? &table_->kernel_for(tokens) : nullptr;
}

TileChoice::TileChoice(Context& context, const ExpertsSpec& spec, const ExpertLayer& layer)
    : ExpertTable(context, ExpertShape::of(spec, "bfloat16")), context_(context), layer_(layer) {}

// The kernels sum in different orders, so a deterministic back end has only one tile, and a GEMV
// that agrees with it.
std::vector<std::optional<TileSize>> TileChoice::usable(int tokens) const {
  const Queue& queue = context_.queue();
  if (context_.options.deterministic) {
    if (!layer_.held.is_partial() && ordered_expert_gemv_fits(queue, layer_, tokens) &&
        gemv_microseconds(layer_, tokens) <= grouped_microseconds(queue, layer_, tokens, kHopper)) {
      return {std::nullopt};
    }
    return {queue.generation == 9 ? kHopperTile : kLargeTile};
  }
  std::vector<std::optional<TileSize>> sizes = {kSmallTile, kLargeTile};
  if (queue.generation == 9) {
    sizes.emplace_back(kHopperTile);
  }
  if (can_use_gemv(queue, layer_, tokens)) {
    sizes.emplace_back();
  }
  std::ranges::stable_partition(sizes, [cheapest = cheapest_tile(queue, layer_, tokens)](
                                           auto size) { return size == cheapest; });
  return sizes;
}

std::optional<TileSize> TileChoice::choose(int tokens) const {
  const std::vector<std::optional<TileSize>> sizes = usable(tokens);
  const std::string* listed = listed_kernel(tokens);
  const auto found = listed != nullptr ? std::ranges::find(sizes, *listed, name_of) : sizes.end();
  return found != sizes.end() ? *found : sizes.front();
}

std::vector<std::string> TileChoice::candidates(int tokens) const {
  const std::vector<std::optional<TileSize>> sizes = usable(tokens);
  std::vector<std::string> names(sizes.size());
  std::ranges::transform(sizes, names.begin(), name_of);
  return names;
}

}  // namespace sapwood::cuda
