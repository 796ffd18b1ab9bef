// The executor and its memory plan, driven by hand-made plans on the reference back end.
#include "exec/executor.h"

#include <gtest/gtest.h>

#include <numeric>
#include <set>

#include "backend/ref/backend.h"
#include "exec/memory_plan.h"
#include "exec/packing.h"
#include "models/registry.h"

namespace sapwood {
namespace {

constexpr int kVocabulary = 50;
constexpr int kSlots = 11;
constexpr int kContextTokens = 256;

ExecutorOptions small_options(int page_tokens = 16, int context_tokens = kContextTokens) {
  return {.backend = {.dtype = DType::kF32,
                      .page_tokens = page_tokens,
                      .max_rows = kSlots,
                      .max_tokens = 200,
                      .context_tokens = context_tokens},
          .max_cache_tokens = kSlots * kContextTokens};
}

// One layer keeps all positions and one a window, so there are two groups.
std::unique_ptr<Executor> load(const ExecutorOptions& options) {
  const Config config(*Json::parse(R"({
    "model_type": "mistral", "vocab_size": 50, "hidden_size": 32, "intermediate_size": 48,
    "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1,
    "sliding_window": 200, "layer_types": ["full_attention", "sliding_attention"]})"),
                      "test");
  return Executor::load(ref::make_backend(options.backend), *open_dummy(1),
                        describe_model(config).build, options);
}

// Gives a slot the pages that `owner` would have, in both groups.
void bind(StepPlan& plan, int slot, int owner, int pages = kContextTokens / 16) {
  for (int group = 0; group < 2; ++group) {
    for (int index = 0; index < pages; ++index) {
      plan.bindings.push_back({group, SlotId(slot), index, PageId(owner * pages + index)});
    }
  }
}

// The token at a position depends on `text`, so that the same text can be fed in any pieces.
StepRow& feed(StepPlan& plan, int slot, int text, int start, int count) {
  for (int position = start; position < start + count; ++position) {
    plan.tokens.push_back(random_bits(text, position) % kVocabulary);
  }
  return plan.rows.emplace_back(StepRow{.slot = SlotId(slot),
                                        .token_count = count,
                                        .start = start,
                                        .samples = true,
                                        .wants_logprob = true,
                                        .sampling = {.seed = static_cast<uint64_t>(text)}});
}

StepResult run(Executor& executor, const StepPlan& plan) {
  executor.launch(plan);
  return executor.collect();
}

// The reference back end computes each row by itself, so equal work gives equal bits.
using Outcome = std::pair<TokenId, float>;

Outcome outcome(const TokenScore& score) {
  return {score.token, score.logprob};
}

Outcome alone(int text, int length) {
  StepPlan plan;
  bind(plan, 0, 0);
  feed(plan, 0, text, 0, length);
  return outcome(run(*load(small_options()), plan).rows[0].output[0]);
}

TEST(Executor, AnswersInTheOrderOfThePlan) {
  const std::vector<int> lengths = {9, 1, 30, 1, 2};
  StepPlan plan{.id = StepId(7)};
  for (int row = 0; row < lengths.size(); ++row) {
    bind(plan, 8 - row, row);
    StepRow& added = feed(plan, 8 - row, row, 0, lengths[row]);
    added.generation = 100 + row;
    added.top_count = 16 * row;
  }
  plan.rows[1].wants_logprob = false;
  plan.rows[2].samples = false;

  const StepResult result = run(*load(small_options()), plan);
  EXPECT_EQ(result.id, plan.id);
  EXPECT_EQ(result.tokens, (std::vector{alone(0, 9).first, alone(1, 1).first, alone(3, 1).first,
                                        alone(4, 2).first}));
  for (int row = 0; row < lengths.size(); ++row) {
    const RowResult& answer = result.rows[row];
    EXPECT_EQ(answer.slot, SlotId(8 - row));
    EXPECT_EQ(answer.generation, 100 + row);
    EXPECT_EQ(answer.token_count, row == 2 ? 0 : 1);
    ASSERT_EQ(answer.output.size(), row == 1 || row == 2 ? 0 : 1);
    for (const TokenScore& score : answer.output) {
      EXPECT_EQ(outcome(score), alone(row, lengths[row]));
      EXPECT_EQ(score.top.size(), std::min(16 * row, kVocabulary));
    }
  }
}

// Decodes with ever fewer rows and two steps in flight, so that every bucket is captured and
// reused.
std::vector<Outcome> decode_shrinking_batch(const ExecutorOptions& options) {
  const std::unique_ptr<Executor> executor = load(options);
  StepPlan prefill;
  for (int slot = 0; slot < kSlots; ++slot) {
    bind(prefill, slot, slot);
    feed(prefill, slot, slot, 0, 3 + slot);
  }
  executor->launch(prefill);

  std::vector<Outcome> outcomes;
  for (int step = 0; step < 2 * kSlots; ++step) {
    StepPlan plan;
    for (int slot = kSlots - 1; slot >= step / 2; --slot) {
      feed(plan, slot, slot, 3 + slot + step, 0);
    }
    executor->launch(plan);
    for (const RowResult& row : executor->collect().rows) {
      outcomes.push_back(outcome(row.output[0]));
    }
  }
  return outcomes;
}

TEST(Executor, PaddedGraphsChangeNothing) {
  const std::vector<Outcome> expected = decode_shrinking_batch(small_options());
  for (const int max_graph_rows : {1, 7, 256}) {
    ExecutorOptions options = small_options();
    options.graphs_on_host = true;
    options.max_graph_rows = max_graph_rows;
    EXPECT_EQ(decode_shrinking_batch(options), expected) << max_graph_rows;
  }
}

// Prompts of all sizes join and leave a batch that decodes, and every third is fed in two chunks.
std::vector<Outcome> serve_mixed_batches(ExecutorOptions options) {
  options.backend.max_rows = 64;
  const std::unique_ptr<Executor> executor = load(options);
  std::vector<int> lengths(kSlots);
  std::vector<Outcome> outcomes;
  for (int step = 0; step < 40; ++step) {
    StepPlan plan;
    for (int slot = 0; slot < kSlots; ++slot) {
      if (step == 0) {
        bind(plan, slot, slot);
      }
      const uint64_t draw = random_bits(step, slot) >> 8;
      const bool is_new = lengths[slot] == 0 || draw % 7 == 0;
      const bool is_prompt = is_new || lengths[slot] % 3 == 0;
      const int count = is_prompt ? 1 + static_cast<int>(draw / 7 % 16) : 0;
      lengths[slot] = is_new ? 0 : lengths[slot];
      StepRow& row = feed(plan, slot, slot + step, lengths[slot], count);
      lengths[slot] += std::max(count, 1);
      row.samples = !is_prompt || lengths[slot] % 3 != 0;
    }
    for (const RowResult& row : run(*executor, plan).rows) {
      std::ranges::transform(row.output, std::back_inserter(outcomes), outcome);
    }
  }
  return outcomes;
}

TEST(Executor, PaddedGraphsWithPromptsChangeNothing) {
  ExecutorOptions options = small_options();
  const std::vector<Outcome> expected = serve_mixed_batches(options);
  options.graphs_on_host = true;
  EXPECT_EQ(serve_mixed_batches(options), expected);
}

TEST(Executor, MixedBucketsAreFewAndLeaveRoomForTheirPadding) {
  std::set<BatchShape> buckets;
  for (int singles = 0; singles <= 300; ++singles) {
    for (int prompts = 1; prompts <= 9; ++prompts) {
      for (int tokens = singles + 2 * prompts; tokens <= 600; tokens += 7) {
        const auto bucket = mixed_bucket({singles + prompts, tokens, singles}, 256, 512);
        if (!bucket) {
          ASSERT_TRUE(singles > 128 || prompts > 7 || tokens > 400);
          continue;
        }
        const int rows = bucket->rows - bucket->single_rows - prompts;
        const int spare = bucket->tokens - bucket->single_rows - (tokens - singles);
        const int last_row = spare - kLeastPaddingTokens * (rows - 1);
        ASSERT_TRUE(bucket->single_rows >= singles && rows > 0 && bucket->tokens <= 512);
        ASSERT_TRUE(last_row >= kLeastPaddingTokens && last_row <= kMostPaddingTokens);
        buckets.insert(*bucket);
      }
    }
  }
  EXPECT_LT(buckets.size(), 180);
}

TEST(Executor, BucketsCoverEveryBatchAndStayWithinTheLimit) {
  std::vector<int> buckets;
  for (int rows = 1; rows <= 35; ++rows) {
    const int bucket = graph_bucket(rows, 35);
    EXPECT_GE(bucket, rows);
    if (bucket == rows) {
      buckets.push_back(bucket);
    }
  }
  EXPECT_EQ(buckets, (std::vector{1, 2, 3, 4, 6, 8, 16, 24, 32, 35}));
}

TEST(Executor, PromptScoresDoNotDependOnChunks) {
  constexpr int kLength = 190;  // more than the rows of logits
  const auto score_in_chunks = [](int chunk) {
    const std::unique_ptr<Executor> executor = load(small_options());
    std::vector<Outcome> outcomes;
    for (int start = 0; start < kLength; start += chunk) {
      StepPlan plan;
      bind(plan, 0, 0);
      StepRow& row = feed(plan, 0, 5, start, chunk);
      row.samples = start + chunk == kLength;
      row.scored_count = row.samples ? chunk - 1 : chunk;
      row.next_prompt_token = random_bits(5, start + chunk) % kVocabulary;
      const StepResult result = run(*executor, plan);
      for (const TokenScore& score : result.rows[0].prompt) {
        outcomes.push_back(outcome(score));
      }
    }
    return outcomes;
  };
  const std::vector<Outcome> whole = score_in_chunks(kLength);
  ASSERT_EQ(whole.size(), kLength - 1);
  EXPECT_EQ(whole.back().first, random_bits(5, kLength - 1) % kVocabulary);
  EXPECT_EQ(score_in_chunks(19), whole);
  EXPECT_EQ(score_in_chunks(1), whole);
}

TEST(Executor, CopiesWholePagesBeforeAndAfterAStep) {
  const std::unique_ptr<Executor> executor = load(small_options());
  StepPlan first;
  bind(first, 0, 0);
  feed(first, 0, 3, 0, 10);
  StepPlan second;
  bind(second, 1, 1);
  feed(second, 1, 3, 10, 4);
  for (int group = 0; group < 2; ++group) {
    first.copies_after.push_back({group, PageId(0), PageId(100)});
    second.copies_before.push_back({group, PageId(100), PageId(kContextTokens / 16)});
  }
  run(*executor, first);
  EXPECT_EQ(outcome(run(*executor, second).rows[0].output[0]), alone(3, 14));
}

TEST(Executor, APlanWithNoRowsStillBindsPages) {
  const std::unique_ptr<Executor> executor = load(small_options());
  StepPlan bindings;
  bind(bindings, 2, 5);
  EXPECT_TRUE(run(*executor, bindings).rows.empty());
  StepPlan plan;
  feed(plan, 2, 4, 0, 40);
  EXPECT_EQ(outcome(run(*executor, plan).rows[0].output[0]), alone(4, 40));
}

TEST(Executor, TakesMoreBindingsThanOneUploadHolds) {
  constexpr int kPages = 14000;
  ExecutorOptions options = small_options(/*page_tokens=*/1, kPages);
  options.max_cache_tokens = kPages * kSlots;
  options.backend.max_tokens = kPages * kSlots / 2;
  StepPlan plan;
  for (int slot = 0; slot < kSlots; ++slot) {
    bind(plan, slot, slot, kPages);
    feed(plan, slot, slot, 0, 5);
  }
  const StepResult result = run(*load(options), plan);
  for (int slot = 0; slot < kSlots; ++slot) {
    EXPECT_EQ(outcome(result.rows[slot].output[0]), alone(slot, 5));
  }
}

TEST(Executor, TheLargestStepAllocatesNothing) {
  const std::unique_ptr<Executor> executor = load(small_options());
  const int64_t bytes = executor->backend().memory().allocated_bytes;
  StepPlan plan;
  for (int slot = 0; slot < kSlots; ++slot) {
    bind(plan, slot, slot);
    StepRow& row = feed(plan, slot, slot, 0, slot == 0 ? 200 - (kSlots - 1) : 1);
    row.scored_count = row.token_count - 1;
    row.top_count = LogprobsWanted::kMaxTop;
  }
  EXPECT_EQ(run(*executor, plan).tokens.size(), kSlots);
  EXPECT_EQ(executor->backend().memory().allocated_bytes, bytes);
}

constexpr int64_t kGiB = int64_t{1} << 30;

// A page of each group takes 1 MiB.
CacheLayout layout_of(const std::vector<Retention>& retentions) {
  CacheLayout layout{.page_tokens = 16};
  for (const Retention& retention : retentions) {
    layout.groups.push_back({retention, {{"keys", "", 1 << 17, 4}, {"values", "", 1 << 17, 4}}});
  }
  return layout;
}

struct CachePlan : testing::Test {
  std::vector<int> pages(bool is_host) const {
    return plan_cache(layout, options, memory, is_host);
  }

  CacheLayout layout = layout_of({Retention()});
  ExecutorOptions options{.backend = {.max_rows = 4, .max_tokens = 64, .context_tokens = 1024}};
  DeviceMemory memory{80 * kGiB, 60 * kGiB, 16 * kGiB};
};

// Each count is one short, because the spare page takes room too.
TEST_F(CachePlan, AGpuGivesWhatIsLeft) {
  EXPECT_EQ(pages(false), std::vector{59 * 1024 - 1});
  options.memory_fraction = 0.5;
  EXPECT_EQ(pages(false), std::vector{24 * 1024 - 1});
  options.memory_fraction = 1;
  EXPECT_EQ(pages(false), std::vector{60 * 1024 - 256 - 1});
  options.memory_fraction = 0.2;
  EXPECT_THROW(pages(false), StartupError);
}

TEST_F(CachePlan, AHostGivesOneContextWithinAQuarterOfItsMemory) {
  EXPECT_EQ(pages(true), std::vector{2 * 1024 - 1});
  options.backend.context_tokens = 16 * 5000;
  EXPECT_EQ(pages(true), std::vector{5000});
  options.backend.context_tokens = 1 << 20;
  EXPECT_EQ(pages(true), std::vector{20 * 1024 - 1});
}

TEST_F(CachePlan, AStatedSizeIsKeptIfItFits) {
  for (const bool is_host : {false, true}) {
    options.max_cache_tokens = 100;
    EXPECT_EQ(pages(is_host), std::vector{6});
    options.max_cache_tokens = 16 * 40000;
    EXPECT_EQ(pages(is_host), std::vector{40000});
    options.max_cache_tokens = int64_t{1} << 50;
    EXPECT_EQ(pages(is_host), std::vector{(is_host ? 60 : 59) * 1024 - 1});
    options.max_cache_tokens = 15;
    EXPECT_THROW(pages(is_host), StartupError);
  }
}

TEST_F(CachePlan, GroupsShareTheMemoryByWhatTheyKeep) {
  layout =
      layout_of({Retention(), {Retention::Kind::kWindow, 128}, {Retention::Kind::kSnapshot, 1024}});
  const std::vector<int> counts = pages(false);
  EXPECT_GT(counts[0], 3 * counts[1]);
  EXPECT_GT(counts[1], counts[2]);
  EXPECT_GT(counts[2], options.backend.max_rows);
  const int with_spares = std::accumulate(counts.begin(), counts.end(), 3);
  EXPECT_LE(with_spares, 59 * 1024);
  EXPECT_GE(with_spares, 59 * 1024 - 2);
}

TEST_F(CachePlan, LargeStatesLowerTheSlotsAndLeaveHalfOfTheMemory) {
  layout.groups.push_back({{Retention::Kind::kSnapshot, 8192}, {{"states", "", kGiB / 4, 4}}});
  options.backend.max_rows = 256;
  EXPECT_EQ(pages(false), (std::vector{29 * 1024 - 1, 29}));
  EXPECT_EQ(usable_slots(layout, pages(false), 256), 21);
  EXPECT_EQ(usable_slots(layout, pages(false), 8), 8);

  memory.free_bytes = 5 * kGiB;
  EXPECT_EQ(pages(false), (std::vector{1024 - 1, 2}));
  EXPECT_EQ(usable_slots(layout, pages(false), 256), 1);
}

}  // namespace
}  // namespace sapwood
