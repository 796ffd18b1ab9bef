// What the host and storage tiers keep, and how long a request waits for them.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "sim/rig.h"

namespace sapwood::sim {
namespace {

using enum Transfer::Kind;
using Hits = std::array<int, 3>;  // tokens from device, host and storage

constexpr int kPromptTokens = 641;
constexpr int kHitTokens = 640;
constexpr StoragePolicy kPatient{.prefetch = PrefetchPolicy::kWaitComplete};

// The device holds one prompt and the host several.
Scene tiered(const std::vector<Retention>& retentions = {kKeepAll},
             WritePolicy policy = WritePolicy::kWriteThrough) {
  Scene scene = roomy(retentions);
  for (size_t group = 0; group < retentions.size(); ++group) {
    scene.limits.pages[group] = retentions[group].kind == Retention::Kind::kSnapshot ? 3 : 41;
  }
  scene.options.host_pages.assign(retentions.size(), 200);
  scene.options.write_policy = policy;
  return scene;
}

Request request_of(int variant) {
  return {.prompt = prompt_of(kPromptTokens, variant), .max_new_tokens = 1};
}

Hits hits_of(const Progress& told) {
  const auto [host, storage, peer] = told.tier_hits;
  return {told.cached_tokens - host - storage, host, storage};
}

Hits serve(Rig& rig, int variant) {
  return hits_of(rig.serve(request_of(variant)));
}

// Leaves prompt 0 in storage alone.
void fill_store(Rig& rig, const StoragePolicy& policy) {
  rig.set_storage(policy);
  serve(rig, 0);
  ASSERT_TRUE(rig.flush());
}

int count_in_flight(const Rig& rig, Transfer::Kind kind) {
  return static_cast<int>(std::ranges::count_if(
      rig.tiers().in_flight(), [&](const auto& entry) { return entry.second.kind == kind; }));
}

const std::vector<std::vector<Retention>> kLayouts = {
    {kKeepAll},
    {kKeepAll, window_of(100)},
    {window_of(100)},
    {kKeepAll, snapshot_every(256)},
    {snapshot_every(256)},
};

TEST(Tiers, EveryKindOfStateComesBackFromTheHost) {
  for (const auto& retentions : kLayouts) {
    for (const WritePolicy policy : {WritePolicy::kWriteThrough, WritePolicy::kWriteBack}) {
      Rig rig(tiered(retentions, policy));
      serve(rig, 0);
      serve(rig, 1);
      serve(rig, 2);
      EXPECT_EQ(serve(rig, 0), (Hits{0, kHitTokens, 0}));
    }
  }
}

TEST(Tiers, EveryKindOfStateComesBackFromStorage) {
  for (const auto& retentions : kLayouts) {
    Rig rig(tiered(retentions));
    fill_store(rig, kPatient);
    EXPECT_EQ(serve(rig, 0), (Hits{0, 0, kHitTokens}));
    serve(rig, 1);
    serve(rig, 2);
    EXPECT_EQ(serve(rig, 0), (Hits{0, kHitTokens, 0}));
  }
}

TEST(Tiers, APrefillServerOffersJustWhatADecodeServerResumesFrom) {
  for (const auto& retentions : kLayouts) {
    Rig rig(tiered(retentions, WritePolicy::kWriteBack));
    rig.submit(request_of(0), Handoff::kPrefill);
    rig.run();
    ASSERT_TRUE(rig.flush());
    const int request = rig.submit(request_of(0), Handoff::kDecode);
    EXPECT_FALSE(rig.launch());
    EXPECT_EQ(std::ssize(rig.tiers().in_flight().begin()->second.pages),
              rig.tiers().stored_pages());
    rig.run();
    EXPECT_EQ(rig.told(request).tier_hits.peer_tokens, kHitTokens);
  }
}

TEST(Tiers, AStepTakesAQuarterOfThePromptsThatAreToBeOffered) {
  for (const int requests : {1, 2, 8}) {
    Scene scene = roomy();
    scene.limits.step_tokens = scene.limits.context_tokens = 8192;
    scene.limits.pages = scene.options.host_pages = {3000};
    Rig rig(scene);
    for (int variant = 0; variant < requests; ++variant) {
      rig.submit({.prompt = prompt_of(4096, variant), .max_new_tokens = 1}, Handoff::kPrefill);
    }
    EXPECT_EQ(std::ssize(rig.launch()->tokens), requests * 1024);
    rig.complete();
    // The offer does not wait for the backup's result.
    EXPECT_EQ(count_in_flight(rig, kBackup), 1);
    EXPECT_EQ(count_in_flight(rig, kOffer), requests == 8 ? 2 : 1);
    rig.run();
  }
}

TEST(Tiers, AnAbandonedLoadIsAMissWhosePagesStayAsideUntilItEnds) {
  Rig rig(tiered());
  fill_store(rig, kPatient);
  const int request = rig.submit(request_of(0));
  EXPECT_FALSE(rig.launch());
  rig.finish_oldest_transfer();  // the lookup
  for (const auto& [id, load] : std::map(rig.tiers().in_flight())) {
    rig.abandon_transfer(id);
  }
  EXPECT_EQ(rig.scheduler().transfers_in_flight(), 0);
  EXPECT_EQ(rig.scheduler().load().host.used_tokens, kHitTokens);
  rig.run();
  EXPECT_EQ(hits_of(rig.told(request)), (Hits{0, 0, 0}));
  ASSERT_TRUE(rig.flush());
  EXPECT_EQ(rig.scheduler().load().host.used_tokens, 0);
}

TEST(Tiers, EachPolicyCopiesAtItsOwnTime) {
  const auto host_tokens = [](WritePolicy policy, const std::vector<int>& variants) {
    Rig rig(tiered({kKeepAll}, policy));
    for (const int variant : variants) {
      serve(rig, variant);
    }
    return rig.scheduler().load().host.used_tokens;
  };
  EXPECT_EQ(host_tokens(WritePolicy::kWriteThrough, {0}), kHitTokens);
  EXPECT_EQ(host_tokens(WritePolicy::kWriteThroughSelective, {0, 1}), 0);
  EXPECT_EQ(host_tokens(WritePolicy::kWriteThroughSelective, {0, 0}), kHitTokens);
  EXPECT_EQ(host_tokens(WritePolicy::kWriteBack, {0, 0}), 0);
  EXPECT_EQ(host_tokens(WritePolicy::kWriteBack, {0, 1}), kHitTokens);
}

TEST(Tiers, TheHostEvictsTheEndOfThePrefixThatWasUsedLongestAgo) {
  Scene scene = tiered();
  scene.options.host_pages = {100};
  Rig rig(scene);
  for (const int variant : {0, 1, 0, 2}) {
    serve(rig, variant);
  }
  EXPECT_EQ(serve(rig, 0)[1], kHitTokens);
  EXPECT_GT(serve(rig, 1)[1], 0);
}

TEST(Tiers, AWindowLoadsOnlyItsLastPages) {
  Rig rig(tiered({window_of(100)}));
  fill_store(rig, kPatient);
  serve(rig, 0);
  EXPECT_EQ(rig.scheduler().load().host.used_tokens, 112);
}

TEST(Tiers, RequestsThatArriveTogetherShareOneLoadAndOneRestore) {
  Scene scene = tiered();
  scene.limits.pages = {64};
  Rig rig(scene);
  fill_store(rig, kPatient);
  const int first = rig.submit(request_of(0));
  const int second = rig.submit(request_of(0));
  size_t restores = 0;
  for (const StepPlan& plan : rig.run()) {
    restores += plan.restores.size();
  }
  EXPECT_EQ(restores, kHitTokens / 16);
  EXPECT_EQ(rig.told(first).cached_tokens, kHitTokens);
  EXPECT_EQ(rig.told(second).cached_tokens, kHitTokens);
}

TEST(Tiers, AFailedLoadShortensTheHit) {
  Rig rig(tiered());
  fill_store(rig, kPatient);
  const int request = rig.submit(request_of(0));
  EXPECT_FALSE(rig.launch());
  rig.finish_oldest_transfer();
  ASSERT_EQ(count_in_flight(rig, kLoad), 2);
  rig.finish_oldest_transfer();
  EXPECT_FALSE(rig.launch());
  rig.finish_oldest_transfer({.one_in = 1});
  rig.run();
  EXPECT_EQ(hits_of(rig.told(request)), (Hits{0, 0, 512}));
}

TEST(Tiers, AtItsDeadlineARequestGoesOnWithWhatHasCome) {
  Rig rig(tiered());
  fill_store(rig, {.timeout_seconds = 1, .timeout_seconds_per_ki_token = 1.6});
  const int request = rig.submit(request_of(0));
  EXPECT_FALSE(rig.launch());
  EXPECT_EQ(rig.scheduler().next_deadline(), 2);
  rig.finish_oldest_transfer();
  rig.finish_oldest_transfer();
  rig.tick(1.9);
  EXPECT_FALSE(rig.launch());
  rig.tick(2);
  EXPECT_TRUE(rig.launch());
  rig.run();
  EXPECT_EQ(hits_of(rig.told(request)), (Hits{0, 0, 512}));
}

TEST(Tiers, BestEffortNeverWaitsButUsesItsTimeInTheQueue) {
  Scene scene = tiered();
  scene.limits.slots = 1;
  Rig rig(scene);
  fill_store(rig, {.prefetch = PrefetchPolicy::kBestEffort});
  rig.submit(request_of(1));
  const int queued = rig.submit(request_of(0));
  EXPECT_TRUE(rig.launch());
  rig.run();
  EXPECT_EQ(hits_of(rig.told(queued)), (Hits{0, 0, kHitTokens}));
}

TEST(Tiers, OthersPassARequestThatWaitsForStorage) {
  Rig rig(tiered());
  rig.set_storage(kPatient);
  rig.submit(request_of(0));
  const int quick = rig.submit({.prompt = prompt_of(100, 1), .max_new_tokens = 1});
  const std::optional<StepPlan> plan = rig.launch();
  ASSERT_TRUE(plan && plan->rows.size() == 1);
  EXPECT_EQ(Rig::request_of(plan->rows[0]), quick);
}

TEST(Tiers, APageThatStorageRefusedIsOfferedAgainAtItsNextUse) {
  Rig rig(tiered());
  rig.set_storage(kPatient);
  rig.submit(request_of(0));
  rig.run({.one_in = 1});
  EXPECT_EQ(rig.tiers().stored_pages(), 0);
  serve(rig, 0);
  EXPECT_EQ(rig.tiers().stored_pages(), kHitTokens / 16);
}

TEST(Tiers, ContentAndAdaptersAreKeyedInTheTreeAndInStorage) {
  for (const bool flushes : {false, true}) {
    Rig rig(tiered());
    rig.set_storage(kPatient);
    const auto hit = [&](std::string_view content, const std::string& adapter) {
      Request request = request_of(0);
      request.content_spans = {{.start = 335, .length = 50, .hash = sha256(content)}};
      request.adapter_identity = adapter;
      EXPECT_TRUE(!flushes || rig.flush());
      return rig.serve(request).cached_tokens;
    };
    EXPECT_EQ(hit("a cat", ""), 0);
    EXPECT_EQ(hit("a dog", ""), 320);
    EXPECT_EQ(hit("a cat", ""), kHitTokens);
    EXPECT_EQ(hit("a cat", "tuned"), 0);
  }
}

// From hashlib. Stored pages are lost if these change.
TEST(Tiers, HashesAreThoseOfTheStoredFormat) {
  const std::string space = PrefixKey::space_of({.cache_salt = "salt"}, {});
  const std::vector<TokenId> tokens = {1, 2, 3, 70000};
  const Digest hash = hash_page(hash_space(space), {.tokens = tokens});
  EXPECT_EQ(std::vector(hash.begin(), hash.begin() + 6),
            (std::vector<uint8_t>{238, 198, 73, 161, 155, 130}));
}

}  // namespace
}  // namespace sapwood::sim
