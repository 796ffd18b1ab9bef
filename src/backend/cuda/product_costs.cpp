// Times are in microseconds on an H100. Other GPUs are slower, but in about the same proportions.
#include "backend/cuda/product_costs.h"

#include <algorithm>
#include <limits>

namespace sapwood::cuda {
namespace {

constexpr int kMaxSplits = 16;
constexpr int64_t kMaxSplitSumBytes = 24 << 20;
constexpr double kBytesPerMicrosecond = 3e6;
constexpr double kSplitSumBytesPerMicrosecond = 2e6;  // written and read again
constexpr double kPassMicroseconds = 2.5;             // of one more small kernel
// Below this, reading the weights takes longer than multiplying them by bfloat16.
constexpr int kLeastRoundedRows = 65;

int64_t sum_bytes(const TiledMatrix& weights, int rows, int splits) {
  return int64_t{4} * splits * rows * weights.bands() * kBandRows;
}

// A multiprocessor's time for one step of an item, and for the item's start and end.
struct Speed {
  double step_microseconds;
  double item_microseconds;
};

// Keeps the fastest of the plans that it is shown.
class Contest {
 public:
  Contest(const Queue& queue, const TiledMatrix& weights, int rows)
      : queue_(queue), weights_(weights), rows_(rows) {}

  const ProductPlan& winner() const { return winner_; }

  // With any number of splits.
  void enter(ProductPlan plan, const Speed& speed) {
    const int blocks = std::max(plan.work.tile_rows / 128, 1) *
                       ceil_div(rows_, plan.work.tile_rows) * plan.work.column_tiles(weights_);
    for (int splits = 1; splits <= std::min(kMaxSplits, weights_.steps()); ++splits) {
      const int64_t bytes = sum_bytes(weights_, rows_, splits);
      if (splits > 1 && bytes > kMaxSplitSumBytes) {
        return;
      }
      const int waves = ceil_div(blocks * splits, queue_.multiprocessors);
      const double products = waves * ceil_div(weights_.steps(), splits) * speed.step_microseconds;
      const double reading = static_cast<double>(weights_.member_bytes()) / kBytesPerMicrosecond;
      const double joining =
          kPassMicroseconds + static_cast<double>(bytes) / kSplitSumBytesPerMicrosecond;
      const double time = std::max(products, reading) + 0.01 * products +
                          waves * speed.item_microseconds + (splits > 1 ? joining : 0);
      if (time < best_microseconds_) {
        best_microseconds_ = time;
        winner_ = plan;
        winner_.work.splits = splits;
      }
    }
  }

 private:
  const Queue& queue_;
  const TiledMatrix& weights_;
  int rows_;
  ProductPlan winner_;
  double best_microseconds_ = std::numeric_limits<double>::infinity();
};

// Of equal tiles with at most `most` rows.
int even_tile_rows(int rows, int most) {
  return round_up(ceil_div(rows, ceil_div(rows, most)), 16);
}

}  // namespace

int64_t split_sum_bytes(const TiledMatrix& weights, int max_rows) {
  return std::min(sum_bytes(weights, max_rows, std::min(kMaxSplits, weights.steps())),
                  kMaxSplitSumBytes);
}

ProductPlan plan_ordered_product(const Queue& queue, int rows, bool has_vector_output) {
  ProductPlan plan = queue.generation == 9 && has_vector_output
                         ? ProductPlan{TileKernel::kHopper, kLargestHopperWork}
                         : ProductPlan{TileKernel::kPortable, kLargestPortableWork};
  plan.work.tile_rows = even_tile_rows(rows, plan.work.tile_rows);
  return plan;
}

ProductPlan plan_product(const Queue& queue, const TiledMatrix& weights, int rows,
                         bool has_vector_output) {
  if (tile_gemv_fits(queue, weights, rows)) {
    return {};
  }
  Contest contest(queue, weights, rows);
  if (queue.generation != 9 || !has_vector_output) {
    const ProductPlan plan = plan_ordered_product(queue, rows, has_vector_output);
    contest.enter(plan, {0.3 + 0.01 * plan.work.tile_rows, 1});
    return contest.winner();
  }
  for (const int most_rows : {kLargestHopperWork.tile_rows, 64, 32}) {
    const int tile_rows = even_tile_rows(rows, most_rows);
    const int width = round_up(tile_rows, tile_rows > 64 ? 32 : 16);
    contest.enter({TileKernel::kHopper, {tile_rows, kLargestHopperWork.tile_bands}},
                  {std::max(0.6 + 0.0072 * width, 0.8), 1 + 0.015 * width});
  }
  contest.enter({TileKernel::kTall, kTallWork}, {1.36, 3});
  if (weights.format.rounded_inputs != Element::kNone && rows >= kLeastRoundedRows) {
    for (const int tile_rows : {256, 128}) {
      const double unshared = tile_rows == 128 ? 1.02 : 1;
      const bool in_place = sums_in_place(weights.format);
      contest.enter({TileKernel::kBytes, {tile_rows, 16}},
                    {(in_place ? 0.82 : 0.88) * unshared, 4});
      if (in_place) {
        contest.enter({TileKernel::kBytes, {tile_rows, 12}}, {0.66 * unshared, 3});
      }
      contest.enter({TileKernel::kBytes, {tile_rows, 8}}, {0.5 * unshared, 2});
    }
  }
  return contest.winner();
}

}  // namespace sapwood::cuda
