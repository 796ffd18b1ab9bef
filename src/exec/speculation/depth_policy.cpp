#include "exec/speculation/depth_policy.h"

#include <algorithm>

namespace sapwood {
namespace {

// Few, because each has its own graphs. Their chains verify 2, 3, 4, 6, 8, ... tokens.
constexpr int kDepths[] = {1, 2, 3, 5, 7, 11, 15, 23, 31};
constexpr int kSideBranches = 2;  // the tokens that a shallow tree has beyond a chain's

constexpr double kPriorAcceptance = 0.8;  // it weighs as much as one row
constexpr double kKeptByRound = 0.98;
// Useless drafts are then tried so rarely that they cost under 1% of the time.
constexpr double kKeptByPlainStep = 0.99;

constexpr double kHopedLevelCost = 0.02;  // as a share of a step
constexpr int kTimingLifeSteps = 1024;
constexpr size_t kLeastTimings = 2;  // the first may have captured a graph

}  // namespace

DepthPolicy::DepthPolicy(const RoundShape& largest, bool adapts, int most_tokens)
    : adapts_(adapts), most_tokens_(most_tokens), shapes_(1), levels_(largest.depth) {
  for (const int depth : kDepths) {
    if (depth < largest.depth) {
      const int branches = std::min(kSideBranches, largest.breadth - 1);
      const int width = std::min(largest.width, 1 + depth + branches);
      shapes_.push_back({depth, std::min(largest.breadth, width - 1), width});
    }
  }
  shapes_.push_back(largest);
}

RoundShape DepthPolicy::choose(int rows) const {
  const auto fits = [&](const RoundShape& shape) { return rows * shape.width <= most_tokens_; };
  if (!adapts_) {
    const auto found = std::find_if(shapes_.rbegin(), shapes_.rend(), fits);
    return found == shapes_.rend() ? RoundShape() : *found;
  }
  const auto batches = batches_.find(rows);
  double seconds = batches == batches_.end() ? 0 : seconds_of(batches->second, 0);
  if (seconds == 0) {
    return {};
  }
  RoundShape best;
  double best_rate = 1 / seconds;
  for (size_t index = 1; index < shapes_.size() && fits(shapes_[index]); ++index) {
    const int depth = shapes_[index].depth;
    const double measured = seconds_of(batches->second, index);
    const double hoped = seconds * (1 + kHopedLevelCost * (depth - shapes_[index - 1].depth));
    seconds = measured > 0 ? measured : hoped;
    if (const double rate = expected_tokens(depth) / seconds; rate > best_rate) {
      best = shapes_[index];
      best_rate = rate;
    }
  }
  return best;
}

// A level that few rows have reached is expected to do as the one above it.
double DepthPolicy::expected_tokens(int depth) const {
  double acceptance = kPriorAcceptance;
  double survival = 1;
  double tokens = 1;
  for (const Level& level : std::span(levels_).first(depth)) {
    acceptance = (level.accepted + acceptance) / (level.reached + 1);
    survival *= acceptance;
    tokens += survival;
  }
  return tokens;
}

double DepthPolicy::seconds_of(const Batches& batches, size_t shape) {
  const Timing& timing = batches.timings[shape];
  if (timing.count < kLeastTimings || batches.steps - timing.latest_step > kTimingLifeSteps) {
    return 0;
  }
  const size_t held = std::min(timing.count, timing.seconds.size());
  return std::ranges::min(std::span(timing.seconds).first(held));
}

void DepthPolicy::record(int rows, const RoundShape& shape, std::span<const int> advances,
                         double seconds) {
  const double kept = shape.depth > 0 ? kKeptByRound : kKeptByPlainStep;
  for (Level& level : levels_) {
    level = {level.reached * kept, level.accepted * kept};
  }
  for (const int advance : advances) {
    for (int level = 0; level < std::min(advance, shape.depth); ++level) {
      levels_[level].reached += 1;
      levels_[level].accepted += level + 1 < advance ? 1 : 0;
    }
  }

  Batches& batches = batches_[rows];
  batches.timings.resize(shapes_.size());
  Timing& timing = batches.timings[std::ranges::find(shapes_, shape) - shapes_.begin()];
  if (++batches.steps - timing.latest_step > kTimingLifeSteps) {
    timing.count = 0;
  }
  timing.seconds[timing.count % timing.seconds.size()] = seconds;
  timing.count += 1;
  timing.latest_step = batches.steps;
}

}  // namespace sapwood
