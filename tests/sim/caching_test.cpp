// What the prefix cache keeps, and what a later request gets from it.
#include <gtest/gtest.h>

#include "sim/rig.h"

namespace sapwood::sim {
namespace {

int hit_of(Rig& rig, std::vector<TokenId> prompt) {
  return rig.serve({.prompt = std::move(prompt), .max_new_tokens = 1}).cached_tokens;
}

size_t fed_tokens(const std::vector<StepPlan>& plans) {
  size_t tokens = 0;
  for (const StepPlan& plan : plans) {
    tokens += plan.tokens.size();
  }
  return tokens;
}

TEST(Caching, AHitIsWholePagesAndLeavesATokenToFeed) {
  Rig rig(roomy());
  EXPECT_EQ(hit_of(rig, prompt_of(64, 0, 64)), 0);
  EXPECT_EQ(hit_of(rig, prompt_of(64, 0, 64)), 48);
  EXPECT_EQ(hit_of(rig, prompt_of(65, 0, 64)), 64);
  EXPECT_EQ(hit_of(rig, prompt_of(90, 1, 47)), 32);
}

TEST(Caching, APromptThatEndsWithItsPageLeavesStatesForARepeatAndForASequel) {
  Rig rig(roomy({kKeepAll, snapshot_every(512)}));
  hit_of(rig, prompt_of(64, 0, 64));
  EXPECT_EQ(hit_of(rig, prompt_of(64, 0, 64)), 48);
  EXPECT_EQ(hit_of(rig, prompt_of(90, 1, 64)), 64);
}

TEST(Caching, AHitStopsWherePromptScoresStart) {
  Rig rig(roomy());
  hit_of(rig, prompt_of(100));
  const Progress& told = rig.serve({.prompt = prompt_of(100), .logprobs = {.prompt_start = 47}});
  EXPECT_EQ(told.cached_tokens, 32);
  EXPECT_EQ(told.prompt_scores.size(), 52U);
  EXPECT_EQ(rig.scheduler().load().cached_tokens, 96);  // the recomputed pages are not kept twice
}

TEST(Caching, TheNextTurnReusesTheOutput) {
  Rig rig(roomy());
  std::vector<TokenId> turn = prompt_of(20);
  const std::vector<TokenId> reply = rig.serve({.prompt = turn, .max_new_tokens = 50}).tokens;
  turn.insert(turn.end(), reply.begin(), reply.end());
  EXPECT_EQ(hit_of(rig, turn), 64);
}

TEST(Caching, AnOutputLeavesTheSameSnapshotsWhateverItsSteps) {
  for (const int max_advance : {1, 2, 5, 16}) {
    for (const int depth : {1, 2}) {
      Scene scene = roomy({kKeepAll, snapshot_every(64)});
      scene.limits.max_advance = max_advance;
      scene.options.pipeline_depth = depth;
      Rig rig(scene);
      std::vector<TokenId> turn = prompt_of(20);
      const std::vector<TokenId> reply = rig.serve({.prompt = turn, .max_new_tokens = 200}).tokens;
      turn.insert(turn.end(), reply.begin(), reply.end());
      for (const int hit : {192, 128, 64}) {
        turn.resize(hit + 10);
        EXPECT_EQ(hit_of(rig, turn), hit) << max_advance << " tokens a step, depth " << depth;
      }
    }
  }
}

TEST(Caching, SaltsDoNotShare) {
  Rig rig(roomy());
  hit_of(rig, prompt_of(40));
  EXPECT_EQ(rig.serve({.prompt = prompt_of(40), .cache_salt = "a"}).cached_tokens, 0);
  EXPECT_EQ(rig.serve({.prompt = prompt_of(40), .cache_salt = "a"}).cached_tokens, 32);
}

TEST(Caching, TurnedOffItKeepsNothingAndTakesNoSnapshots) {
  Scene scene = roomy({kKeepAll, snapshot_every(16)});
  scene.options.prefix_cache = false;
  Rig rig(scene);
  rig.submit({.prompt = prompt_of(100)});
  rig.submit({.prompt = prompt_of(100)});
  const std::vector<StepPlan> plans = rig.run();
  ASSERT_EQ(plans.size(), 1U);
  EXPECT_TRUE(plans[0].copies_after.empty());
  EXPECT_EQ(rig.scheduler().load().cached_tokens, 0);
}

TEST(Caching, EvictionTakesTheEndOfTheLeastRecentlyUsedPrefix) {
  Scene scene = roomy();
  scene.limits.pages = {9};
  Rig rig(scene);
  hit_of(rig, prompt_of(65, 1));
  hit_of(rig, prompt_of(65, 2));
  EXPECT_EQ(hit_of(rig, prompt_of(65, 1)), 64);
  hit_of(rig, prompt_of(33, 3));
  EXPECT_EQ(hit_of(rig, prompt_of(65, 1)), 64);
  EXPECT_EQ(hit_of(rig, prompt_of(65, 2)), 32);
}

TEST(Caching, AFlushAlsoForgetsPagesThatAStepInFlightHolds) {
  Rig rig(roomy());
  const int request = rig.submit({.prompt = prompt_of(100), .max_new_tokens = 9});
  rig.launch();
  rig.launch();
  rig.complete();
  EXPECT_FALSE(rig.flush());
  rig.end(request, FinishReason::kAbort);
  EXPECT_TRUE(rig.flush());
  EXPECT_EQ(hit_of(rig, prompt_of(100)), 0);
}

TEST(Caching, RequestsThatArriveTogetherComputeALongSharedPrefixOnce) {
  Scene scene = roomy();
  scene.limits.step_tokens = 128;
  Rig rig(scene);
  for (int variant = 0; variant < 4; ++variant) {
    rig.submit({.prompt = prompt_of(330, variant, 320), .max_new_tokens = 5});
  }
  EXPECT_EQ(fed_tokens(rig.run()), 320U + 4 * 10);
}

TEST(Caching, WaitingForAPrefixHoldsUpNoOtherRequest) {
  Rig rig(roomy());
  rig.submit({.prompt = prompt_of(100)});
  rig.submit({.prompt = prompt_of(100)});
  const int unrelated = rig.submit({.prompt = prompt_of(100, 1)});
  const StepPlan plan = *rig.launch();
  ASSERT_EQ(plan.rows.size(), 2U);
  EXPECT_EQ(Rig::request_of(plan.rows[1]), unrelated);
}

TEST(Caching, AWindowServesSequencesLongerThanItsPool) {
  Scene scene = roomy({window_of(33)});
  scene.limits.pages = {3};
  Rig rig(scene);
  EXPECT_EQ(rig.scheduler().max_sequence_tokens(), 1024);
  EXPECT_EQ(rig.serve({.prompt = prompt_of(900), .max_new_tokens = 125}).tokens.size(), 125U);
  scene.limits.pages = {2};
  EXPECT_EQ(Rig(scene).scheduler().max_sequence_tokens(), 32);
}

TEST(Caching, PagesBehindAWindowStillGiveHits) {
  Rig rig(roomy({kKeepAll, window_of(32)}));
  hit_of(rig, prompt_of(400, 0, 400));
  EXPECT_EQ(hit_of(rig, prompt_of(200, 1, 100)), 96);
}

TEST(Caching, AHitNeedsItsWholeWindowAndNothingBefore) {
  Scene scene = roomy({kKeepAll, window_of(32)});
  scene.limits.pages[1] = 6;
  Rig rig(scene);
  hit_of(rig, prompt_of(400, 0, 400));
  EXPECT_EQ(hit_of(rig, prompt_of(401, 0, 400)), 400);
  EXPECT_EQ(hit_of(rig, prompt_of(200, 1, 100)), 0);
}

TEST(Caching, SnapshotsAreTakenAtIntervalsPromptEndsAndBranches) {
  Rig rig(roomy({kKeepAll, snapshot_every(128)}));
  hit_of(rig, prompt_of(300, 0, 300));
  EXPECT_EQ(hit_of(rig, prompt_of(300, 0, 300)), 288);
  EXPECT_EQ(hit_of(rig, prompt_of(300, 1, 200)), 128);
  EXPECT_EQ(hit_of(rig, prompt_of(300, 2, 200)), 192);
}

TEST(Caching, ADeepTreeIsBuiltAndEvictedWithoutRecursion) {
  constexpr int kDepth = 300'000;
  Scene scene = roomy({snapshot_every(kDepth)});
  scene.layout.page_tokens = 1;
  scene.limits = {.slots = 1, .step_tokens = kDepth, .context_tokens = kDepth, .pages = {2}};
  Rig rig(scene);
  hit_of(rig, prompt_of(kDepth));
  EXPECT_EQ(hit_of(rig, prompt_of(kDepth)), kDepth - 1);
  hit_of(rig, prompt_of(5, 1));
  EXPECT_EQ(hit_of(rig, prompt_of(kDepth)), 0);
}

}  // namespace
}  // namespace sapwood::sim
