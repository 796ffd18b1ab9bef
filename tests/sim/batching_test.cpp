// What goes into a step: budgets, overlap, admission, retraction and the order of the queue.
#include <gtest/gtest.h>

#include <algorithm>

#include "sim/rig.h"

namespace sapwood::sim {
namespace {

using Numbers = std::vector<int>;

Numbers token_counts(const std::optional<StepPlan>& plan) {
  Numbers counts;
  for (const StepRow& row : plan.value().rows) {
    counts.push_back(row.token_count);
  }
  return counts;
}

// Runs the rig, and lists its requests as they get their first rows.
Numbers admission_order(Rig& rig) {
  Numbers order;
  for (const StepPlan& plan : rig.run()) {
    for (const StepRow& row : plan.rows) {
      if (std::count(order.begin(), order.end(), Rig::request_of(row)) == 0) {
        order.push_back(Rig::request_of(row));
      }
    }
  }
  return order;
}

Scene one_slot(SchedulePolicy policy, uint64_t seed = 0) {
  Scene scene = roomy();
  scene.limits.slots = 1;
  scene.options = {.policy = policy, .seed = seed};
  return scene;
}

int retractions_in_a_small_pool(float conservativeness, int pipeline_depth) {
  Scene scene = roomy();
  scene.limits.pages = {16};
  scene.options = {.pipeline_depth = pipeline_depth, .conservativeness = conservativeness};
  Rig rig(scene);
  for (int variant = 0; variant < 6; ++variant) {
    rig.submit({.prompt = prompt_of(8 + 3 * variant, variant),
                .max_new_tokens = 130 + 5 * variant,
                .logprobs = {.output = true, .prompt_start = 0}});
  }
  rig.run();
  EXPECT_EQ(rig.told(0).retractions, 0);
  int retractions = 0;
  for (int request = 0; request < rig.requests(); ++request) {
    retractions += rig.told(request).retractions;
  }
  return retractions;
}

TEST(Batching, ChunksFillWhatDecodingLeavesOfTheBudget) {
  Scene scene = roomy();
  scene.limits.step_tokens = 50;
  Rig rig(scene);
  rig.submit({.prompt = prompt_of(10), .max_new_tokens = 9});
  rig.submit({.prompt = prompt_of(100, 1)});
  EXPECT_EQ(token_counts(rig.launch()), (Numbers{10, 40}));
  EXPECT_EQ(token_counts(rig.launch()), (Numbers{0, 49}));
}

TEST(Batching, WithoutChunkingOnlyTheHardCapSplitsAPrompt) {
  Scene scene = roomy();
  scene.limits.step_tokens = 50;
  scene.options.chunked_prefill = false;
  Rig rig(scene);
  rig.submit({.prompt = prompt_of(30)});
  rig.submit({.prompt = prompt_of(30, 1)});
  rig.submit({.prompt = prompt_of(70, 2)});
  Numbers chunks;
  for (const StepPlan& plan : rig.run()) {
    chunks.push_back(static_cast<int>(plan.tokens.size()));
  }
  EXPECT_EQ(chunks, (Numbers{30, 30, 50, 20}));
}

TEST(Batching, OverlapContinuesFromAnUnconfirmedSampleButNotPastTheLimit) {
  Rig rig(roomy());
  rig.submit({.prompt = prompt_of(10), .max_new_tokens = 2});
  EXPECT_EQ(token_counts(rig.launch()), Numbers{10});
  EXPECT_EQ(token_counts(rig.launch()), Numbers{0});
  rig.complete();
  EXPECT_FALSE(rig.launch());
}

TEST(Batching, AnAbortedSlotIsReusedOnlyAfterItsFence) {
  Rig rig(one_slot(SchedulePolicy::kFirstCome));
  const int aborted = rig.submit({.prompt = prompt_of(10), .max_new_tokens = 9});
  rig.submit({.prompt = prompt_of(10, 1)});
  const StepRow before = rig.launch()->rows[0];
  rig.end(aborted, FinishReason::kAbort);
  EXPECT_FALSE(rig.launch());
  rig.complete();
  EXPECT_NE(rig.launch()->rows[0].generation, before.generation);
  EXPECT_TRUE(rig.told(aborted).tokens.empty());
}

TEST(Batching, ARequestForNoTokensOnlyPrefills) {
  Rig rig(roomy());
  const Progress& told = rig.serve({.prompt = prompt_of(32), .logprobs = {.prompt_start = 0}});
  EXPECT_EQ(told.finish, FinishReason::kLength);
  EXPECT_TRUE(told.tokens.empty());
  EXPECT_EQ(told.prompt_scores.size(), 31U);
  EXPECT_EQ(rig.scheduler().load().cached_tokens, 32);
}

TEST(Batching, SpeculationTakesFewerStepsAndStillFillsTheSmallestPool) {
  Scene scene = roomy({kKeepAll, snapshot_every(16)});
  scene.limits.max_advance = 4;
  scene.limits.pages = {8, 1};
  Rig rig(scene);
  ASSERT_EQ(rig.scheduler().max_sequence_tokens(), 128);
  rig.submit({.prompt = prompt_of(9), .max_new_tokens = 120});
  EXPECT_LT(rig.run().size(), 70U);
  EXPECT_EQ(rig.told(0).tokens.size(), 120U);
}

TEST(Admission, LowConservativenessRetractsAndTheDefaultDoesNot) {
  for (const int depth : {1, 2}) {
    EXPECT_GT(retractions_in_a_small_pool(0.1F, depth), 0);
    EXPECT_EQ(retractions_in_a_small_pool(1, depth), 0);
  }
}

TEST(Admission, ItCountsOnThePagesOfRequestsThatEndSooner) {
  Scene scene = roomy();
  scene.limits.pages = {20};
  Rig rig(scene);
  rig.submit({.prompt = prompt_of(200), .max_new_tokens = 20});
  rig.submit({.prompt = prompt_of(10, 1), .max_new_tokens = 290});
  EXPECT_EQ(rig.launch()->rows.size(), 2U);
  rig.run();
  EXPECT_EQ(rig.told(1).retractions, 0);
}

TEST(Admission, TheEstimateLearnsFromStopsAndRetractions) {
  const Sequence open_ended({.prompt = {1}, .max_new_tokens = 100'000}, 0);
  GrowthEstimate estimate(1);
  const int at_first = estimate.growth_tokens(open_ended);
  estimate.on_finish(FinishReason::kLength, 1);
  EXPECT_EQ(estimate.growth_tokens(open_ended), at_first);
  estimate.on_finish(FinishReason::kStop, 1);
  const int learned = estimate.growth_tokens(open_ended);
  EXPECT_LT(learned, at_first);
  estimate.on_retraction();
  const int cautious = estimate.growth_tokens(open_ended);
  EXPECT_GT(cautious, learned);
  estimate.on_step();
  EXPECT_LT(estimate.growth_tokens(open_ended), cautious);
}

// The pool holds 16 whole requests.
size_t steps_for_requests(int requests, float conservativeness = 1) {
  Scene scene = roomy();
  scene.limits.slots = 64;
  scene.limits.pages = {16 * 20 + 5};
  scene.options.conservativeness = conservativeness;
  Rig rig(scene);
  for (int variant = 0; variant < requests; ++variant) {
    rig.submit({.prompt = prompt_of(150, variant), .max_new_tokens = 160});
  }
  return rig.run().size();
}

TEST(Admission, TheLastOfAQueueGetNoWaveOfTheirOwn) {
  for (const int waves : {1, 2}) {
    const size_t whole_waves = steps_for_requests(16 * waves);
    EXPECT_LT(steps_for_requests(16 * waves + 1), whole_waves + 60);
    EXPECT_GT(steps_for_requests(16 * waves + 1, /*conservativeness=*/1.5F), whole_waves + 100);
  }
}

TEST(Admission, ASaturatedBatchStaysFull) {
  Scene scene = roomy();
  scene.limits.slots = 16;
  Rig rig(scene);
  for (int variant = 0; variant < 160; ++variant) {
    rig.submit({.prompt = prompt_of(20, variant), .max_new_tokens = 100});
  }
  // Ten rounds of a hundred steps, with one step between rounds at the most.
  EXPECT_LE(rig.run().size(), 1010U);
}

TEST(Policy, FirstComeAndLongestOutputOrderAsNamed) {
  for (const auto& [policy, order] : {std::pair{SchedulePolicy::kFirstCome, Numbers{0, 1, 2, 3}},
                                      {SchedulePolicy::kLongestOutput, Numbers{1, 3, 2, 0}}}) {
    Rig rig(one_slot(policy));
    for (const int limit : {1, 7, 3, 7}) {
      rig.submit({.prompt = prompt_of(5), .max_new_tokens = limit});
    }
    EXPECT_EQ(admission_order(rig), order);
  }
}

TEST(Policy, LongestPrefixGoesFirst) {
  Rig rig(one_slot(SchedulePolicy::kLongestPrefix));
  rig.serve({.prompt = prompt_of(100, 0, 100)});
  for (const int shared : {0, 80, 40}) {
    rig.submit({.prompt = prompt_of(100, 1, shared)});
  }
  EXPECT_EQ(admission_order(rig), (Numbers{2, 3, 1}));
}

TEST(Policy, TheHeaviestBranchGoesFirstAndDepthFirst) {
  Scene scene = roomy();
  scene.options.policy = SchedulePolicy::kHeaviestBranch;
  Rig rig(scene);
  const std::vector lone = prompt_of(200, 1);
  const std::vector left = prompt_of(70, 2, 32);
  const std::vector right = prompt_of(70, 3, 32);
  for (const auto& prompt : {lone, left, right}) {
    rig.serve({.prompt = prompt});
  }
  for (const auto& prompt : {prompt_of(9, 4), lone, prompt_of(40, 5, 32), left, right, right}) {
    rig.submit({.prompt = prompt});
  }
  EXPECT_EQ(admission_order(rig), (Numbers{7, 8, 6, 5, 4, 3}));
}

TEST(Policy, TheRandomOrderFollowsItsSeed) {
  const auto order_for = [](uint64_t seed) {
    Rig rig(one_slot(SchedulePolicy::kRandom, seed));
    while (rig.requests() < 12) {
      rig.submit({.prompt = prompt_of(5)});
    }
    return admission_order(rig);
  };
  EXPECT_EQ(order_for(1), order_for(1));
  EXPECT_NE(order_for(1), order_for(2));
}

TEST(Policy, NoRequestIsOvertakenForEver) {
  Rig rig(one_slot(SchedulePolicy::kLongestOutput));
  rig.submit({.prompt = prompt_of(5), .max_new_tokens = 1});
  while (rig.requests() < 2 * WaitingQueue::kMostOvertakes) {
    rig.submit({.prompt = prompt_of(5), .max_new_tokens = 2});
  }
  EXPECT_EQ(admission_order(rig)[WaitingQueue::kMostOvertakes], 0);
}

TEST(Priority, HigherGoesFirstAndThePolicyOrdersEquals) {
  Rig rig(one_slot(SchedulePolicy::kLongestOutput));
  for (const auto& [priority, tokens] : {std::pair(0, 9), {-1, 20}, {3, 2}, {0, 12}, {3, 4}}) {
    rig.submit({.prompt = prompt_of(5), .max_new_tokens = tokens, .priority = priority});
  }
  EXPECT_EQ(admission_order(rig), (Numbers{4, 2, 3, 0, 1}));
}

TEST(Priority, ALeadOfMoreThanTenTakesTheSlotOrPagesOfTheLowestAlone) {
  for (const bool lacks_slots : {true, false}) {
    for (const int lead : {10, 11}) {
      Scene scene = roomy();
      (lacks_slots ? scene.limits.slots : scene.limits.pages[0]) = lacks_slots ? 2 : 9;
      Rig rig(scene);
      rig.submit({.prompt = prompt_of(50, 1), .max_new_tokens = 9, .priority = -5});
      rig.submit({.prompt = prompt_of(50, 2), .max_new_tokens = 9, .priority = -4});
      rig.launch();
      rig.submit({.prompt = prompt_of(50, 3), .max_new_tokens = 9, .priority = lead - 5});
      rig.run();
      EXPECT_EQ(rig.told(0).retractions, lead == 11 ? 1 : 0);
      EXPECT_EQ(rig.told(1).retractions + rig.told(2).retractions, 0);
    }
  }
}

}  // namespace
}  // namespace sapwood::sim
