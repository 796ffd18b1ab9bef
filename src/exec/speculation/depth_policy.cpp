#include "exec/speculation/depth_policy.h"

#include <algorithm>
#include <numeric>

namespace sapwood {
namespace {

// Few, because each has its own graphs. Their chains verify 2, 3, 4, 6, 8, ... tokens.
constexpr int kDepths[] = {1, 2, 3, 5, 7, 11, 15, 23, 31};
constexpr int kSideBranches = 2;  // the tokens that a shallow tree has beyond a chain's

constexpr double kPriorAcceptance = 0.8;  // it weighs as much as one row
constexpr double kKeptByRound = 0.98;
constexpr double kKeptByPlainStep = 0.99;

constexpr double kCreditShare = 0.005;  // of plain steps, and so the cost of useless drafts
constexpr double kMostCreditSteps = 2;  // beyond what waking takes

// Of a level whose time is unknown, with credit and without, as shares of a step.
constexpr double kHopedLevelCost = 0.02;
constexpr double kFearedLevelCost = 0.25;
constexpr int kTimingLifeSteps = 1024;
constexpr size_t kLeastTimings = 2;  // the first may have captured a graph

}  // namespace

DepthPolicy::DepthPolicy(const RoundShape& largest, bool adapts, const Room& room)
    : adapts_(adapts), room_(room), shapes_(1), levels_(largest.depth) {
  for (const int depth : kDepths) {
    if (depth < largest.depth) {
      const int branches = std::min(kSideBranches, largest.breadth - 1);
      const int width = std::min(largest.width, 1 + depth + branches);
      shapes_.push_back({depth, std::min(largest.breadth, width - 1), width});
    }
  }
  shapes_.push_back(largest);
  levels_.front() = {.reached = 1, .accepted = kPriorAcceptance};
}

RoundShape DepthPolicy::choose(int rows, double waking_seconds) {
  if (!adapts_) {
    const auto found = std::find_if(shapes_.rbegin(), shapes_.rend(),
                                    [&](const RoundShape& shape) { return fits(rows, shape); });
    return found == shapes_.rend() ? RoundShape() : *found;
  }
  const Batches& batches = batches_of(rows);
  const double plain_seconds = batches.timings[0].least();
  if (plain_seconds == 0 || !fits(rows, shapes_[1])) {
    return {};
  }
  credit_seconds_ = std::min(credit_seconds_, waking_seconds + kMostCreditSteps * plain_seconds);
  const bool has_credit = credit_seconds_ >= waking_seconds;
  if (has_credit && batches.is_old(0)) {
    return {};
  }
  const RoundShape best = fastest(rows, batches, has_credit);
  return best.depth == 0 && has_credit ? shapes_[1] : best;
}

bool DepthPolicy::fits(int rows, const RoundShape& shape) const {
  return rows * shape.width <= room_.verified_tokens && rows * shape.positions() <= room_.positions;
}

DepthPolicy::Batches& DepthPolicy::batches_of(int rows) {
  Batches& batches = batches_[rows];
  batches.timings.resize(shapes_.size());
  return batches;
}

RoundShape DepthPolicy::fastest(int rows, const Batches& batches, bool has_credit) const {
  const double level_cost = has_credit ? kHopedLevelCost : kFearedLevelCost;
  double seconds = batches.timings[0].least();
  RoundShape best;
  double best_rate = 1 / seconds;
  for (size_t index = 1; index < shapes_.size() && fits(rows, shapes_[index]); ++index) {
    const int depth = shapes_[index].depth;
    const double measured =
        has_credit && batches.is_old(index) ? 0 : batches.timings[index].least();
    const double guessed = seconds * (1 + level_cost * (depth - shapes_[index - 1].depth));
    seconds = measured > 0 ? measured : guessed;
    if (const double rate = expected_tokens(depth) / seconds; rate > best_rate) {
      best = shapes_[index];
      best_rate = rate;
    }
  }
  return best;
}

// A level that few rows have reached is expected to do as the one above it.
double DepthPolicy::expected_tokens(int depth) const {
  double acceptance = levels_.front().accepted / levels_.front().reached;
  double survival = 1;
  double tokens = 1;
  for (const Level& level : std::span(levels_).first(depth)) {
    acceptance = (level.accepted + acceptance) / (level.reached + 1);
    survival *= acceptance;
    tokens += survival;
  }
  return tokens;
}

double DepthPolicy::Timing::least() const {
  const size_t held = std::min(count, seconds.size());
  return count < kLeastTimings ? 0 : std::ranges::min(std::span(seconds).first(held));
}

bool DepthPolicy::Batches::is_old(size_t shape) const {
  return steps - timings[shape].latest_step > kTimingLifeSteps;
}

void DepthPolicy::record(int rows, const RoundShape& shape, std::span<const int> advances,
                         double seconds) {
  count_acceptance(shape, advances);

  Batches& batches = batches_of(rows);
  const size_t index = std::ranges::find(shapes_, shape) - shapes_.begin();
  Timing& timing = batches.timings[index];
  timing.count = batches.is_old(index) ? 0 : timing.count;
  timing.seconds[timing.count++ % timing.seconds.size()] = seconds;
  timing.latest_step = ++batches.steps;

  const double plain_seconds = batches.timings[0].least();
  if (shape.depth == 0) {
    credit_seconds_ += kCreditShare * plain_seconds;
  } else if (plain_seconds > 0 && timing.least() > 0 && !advances.empty()) {
    const double tokens = std::accumulate(advances.begin(), advances.end(), 0.0);
    credit_seconds_ += tokens / advances.size() * plain_seconds - timing.least();
  }
}

// Plain steps leave the rates as they are, but let the next round count for more.
void DepthPolicy::count_acceptance(const RoundShape& shape, std::span<const int> advances) {
  const double idly_kept = levels_.front().reached > 1 ? kKeptByPlainStep : 1;
  const double kept = shape.depth > 0 ? kKeptByRound : idly_kept;
  for (Level& level : levels_) {
    level = {level.reached * kept, level.accepted * kept};
  }
  for (const int advance : advances) {
    for (int level = 0; level < std::min(advance, shape.depth); ++level) {
      levels_[level].reached += 1;
      levels_[level].accepted += level + 1 < advance ? 1 : 0;
    }
  }
}

}  // namespace sapwood
