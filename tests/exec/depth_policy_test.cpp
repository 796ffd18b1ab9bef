// The policy against simulated devices and drafters, judged by the time that it takes for a token.
#include "exec/speculation/depth_policy.h"

#include <gtest/gtest.h>

#include <random>

namespace sapwood {
namespace {

constexpr RoundShape kLargest{15, 1, 16};
constexpr DepthPolicy::Room kRoom{1024, 1024};

constexpr int kPromptTokens = 128;
constexpr int kRequestSteps = 128;

struct World {
  double acceptance = 0;
  double draft_seconds = 0;    // for each level, where a plain step of one row takes 1
  int free_tokens = 0;         // beyond these, a step's time grows with its tokens
  double reading_seconds = 0;  // for each token that a sleeping draft has missed

  double seconds(int rows, const RoundShape& shape) const {
    return std::max(1.0, 1.0 * rows * shape.width / free_tokens) + draft_seconds * shape.depth;
  }
};

// Tokens a second for each row, as a multiple of plain decoding's.
double speedup(DepthPolicy& policy, const World& world, int rows, int steps = 4000) {
  std::mt19937 random(1);
  std::bernoulli_distribution accepts(world.acceptance);
  double tokens = 0;
  double seconds = 0;
  int unread_steps = 0;
  for (int step = 0; step < steps; ++step) {
    unread_steps = step % kRequestSteps == 0 ? kPromptTokens : unread_steps + 1;
    const double waking_seconds = world.reading_seconds * rows * unread_steps;
    const RoundShape shape = policy.choose(rows, waking_seconds);
    if (shape.depth > 0) {
      policy.charge(waking_seconds);
      seconds += waking_seconds;
      unread_steps = -1;
    }
    std::vector<int> advances(rows, 1);
    for (int& advance : advances) {
      while (advance <= shape.depth && accepts(random)) {
        ++advance;
      }
      tokens += advance;
    }
    seconds += world.seconds(rows, shape);
    // Now and then the host is late.
    policy.record(rows, shape, advances, world.seconds(rows, shape) + (step % 37 == 0 ? 5 : 0));
  }
  return tokens / rows / seconds * world.seconds(rows, {});
}

double best_fixed_speedup(const World& world, int rows) {
  double best = 1;
  for (int depth = 1; depth <= kLargest.depth && rows * (depth + 1) <= 1024; ++depth) {
    DepthPolicy pinned({depth, 1, depth + 1}, /*adapts=*/false, kRoom);
    best = std::max(best, speedup(pinned, world, rows, 4000 / rows + 50));
  }
  return best;
}

TEST(DepthPolicy, UselessDraftsCostAlmostNothingAtAnyBatch) {
  for (const int rows : {1, 8, 64, 256}) {
    for (const double draft_seconds : {0.0, 0.06, 0.25}) {
      DepthPolicy policy(kLargest, /*adapts=*/true, kRoom);
      EXPECT_GT(speedup(policy, {0, draft_seconds, 128}, rows), 0.985) << rows << " rows";
    }
  }
}

TEST(DepthPolicy, ComesCloseToTheBestFixedDepth) {
  for (const int rows : {1, 32, 256}) {
    for (const double acceptance : {0.3, 0.7, 0.95}) {
      const World world{acceptance, 0.06, 128};
      DepthPolicy policy(kLargest, /*adapts=*/true, kRoom);
      EXPECT_GT(speedup(policy, world, rows), 0.92 * best_fixed_speedup(world, rows))
          << rows << " rows that accept " << acceptance;
    }
  }
}

TEST(DepthPolicy, FindsOutWhenDraftsBecomeUseful) {
  DepthPolicy policy(kLargest, /*adapts=*/true, kRoom);
  speedup(policy, {0, 0.06, 128}, 1);
  EXPECT_GT(speedup(policy, {0.9, 0.06, 128}, 1, 100), 3);
}

TEST(DepthPolicy, WakesASleepingDraftRarelyIfItIsUselessAndInTimeIfNot) {
  for (const int rows : {1, 8, 64}) {
    DepthPolicy policy(kLargest, /*adapts=*/true, kRoom);
    EXPECT_GT(speedup(policy, {0, 0.25, 512, 0.001}, rows), 0.985) << rows << " rows";
    speedup(policy, {0.9, 0.25, 512, 0.001}, rows);
    EXPECT_GT(speedup(policy, {0.9, 0.25, 512, 0.001}, rows, 100), 1.5) << rows << " rows";
  }
}

TEST(DepthPolicy, APinnedRoundShrinksOnlyToFitTheStep) {
  const RoundShape tree{5, 4, 8};
  DepthPolicy policy(tree, /*adapts=*/false, {128, 1024});
  EXPECT_EQ(policy.choose(16), tree);
  for (int rows = 17; rows <= 128; ++rows) {
    const RoundShape shape = policy.choose(rows);
    EXPECT_LE(rows * shape.width, 128);
    EXPECT_TRUE(shape.depth == 0 || (shape.breadth < shape.width && shape.width <= shape.nodes()));
  }
  EXPECT_GT(policy.choose(32).depth, 0);
}

}  // namespace
}  // namespace sapwood
