// Drawing tokens from logits, and scoring them.
#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

#include "ops/adjustment.h"
#include "ops/device.h"

namespace sapwood {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// Samples and scores batches of one size. Row i of the logits belongs to slot `rows - 1 - i`.
class Sampler {
 public:
  Sampler(const Target& target, const Floats& logits, int vocabulary)
      : rows_(static_cast<int>(logits.size() / vocabulary)),
        options_{.max_rows = rows_, .context_tokens = 256},
        device_(target, options_),
        ops_(device_->bind_step_ops({vocabulary, rows_})) {
    device_->finish_loading();
    batch_.emplace(device_, options_);
    logits_ = device_.put_tensor(logits, DType::kF32, vocabulary);
    tokens_ = device_.zeros<TokenId>(rows_);
  }

  // The rows take their settings in turn, each with its own seed.
  std::vector<TokenId> sample(const std::vector<Sampling>& settings, int position = 9) {
    Step step;
    for (int row = 0; row < rows_; ++row) {
      step.rows.push_back({row, 0, 1, position});
      step.sampled.push_back({rows_ - 1 - row, settings[row % settings.size()]});
      step.sampled.back().sampling.seed += row;
    }
    ops_->begin(batch_->upload(step));
    ops_->sample(**batch_, logits_, tokens_);
    std::vector<TokenId> tokens = device_.read(tokens_, rows_);
    EXPECT_EQ(device_.read((*batch_)->state.last_tokens, rows_),
              std::vector(tokens.rbegin(), tokens.rend()));
    return tokens;
  }

  std::vector<Candidate> score(const std::vector<TokenId>& targets, int top_count) {
    const int count = rows_ * (1 + top_count);
    auto* scores = device_.zeros<Candidate>(count);
    ops_->score(logits_, device_.put(targets), top_count, scores);
    return device_.read(scores, count);
  }

  Floats score_watched(const std::vector<TokenId>& watched) {
    const int width = static_cast<int>(watched.size()) / rows_;
    auto* scores = device_.zeros<Candidate>(int64_t{rows_} * 3);
    auto* logprobs = device_.zeros<float>(std::ssize(watched));
    ops_->score(logits_, tokens_, 2, scores);
    ops_->score_watched(logits_, scores, 2, device_.put(watched), width, logprobs);
    return device_.read(logprobs, std::ssize(watched));
  }

  // Follows a `sample`, and uses its settings. Updates the tallies, which have a row for each slot.
  Floats adjust(const std::vector<AdjustedRow>& rows, const std::vector<TokenBias>& biases,
                const std::vector<uint32_t>& masks, std::vector<Tally>& tallies) {
    const Adjustments adjustments{.rows = device_.put(rows),
                                  .biases = device_.put(biases),
                                  .masks = device_.put(masks),
                                  .tallies = device_.put(tallies),
                                  .mask_words = ceil_div(logits_.columns, 32),
                                  .tally_stride = static_cast<int>(tallies.size()) / rows_};
    const Tensor adjusted = device_.blank_tensor(DType::kF32, rows_, logits_.columns);
    ops_->adjust(**batch_, adjustments, logits_, adjusted);
    tallies = device_.read(adjustments.tallies, std::ssize(tallies));
    return device_.read_tensor(adjusted);
  }

  Floats logits() { return device_.read_tensor(logits_); }

 private:
  int rows_;
  BackendOptions options_;
  Device device_;
  std::unique_ptr<StepOps> ops_;
  std::optional<DeviceBatch> batch_;
  Tensor logits_;
  TokenId* tokens_ = nullptr;
};

Floats repeat(const Floats& row, int count) {
  Floats rows;
  for (int index = 0; index < count; ++index) {
    rows.insert(rows.end(), row.begin(), row.end());
  }
  return rows;
}

struct LogitsCase {
  std::string name;
  int vocabulary = 0;
  int rows = 0;
  float spread = 4;
  float mean = 0;
  bool ties = false;
};

const std::vector<LogitsCase> kLogitsCases = {
    {"tiny_vocabulary", 7, 60},          {"one_row", 32000, 1},
    {"odd_vocabulary", 1003, 300},       {"many_ties", 5000, 60, 4, 0, true},
    {"nearly_flat", 4096, 60, 0.01F, 5}, {"all_negative", 2048, 60, 12, -60},
    {"large_vocabulary", 151936, 15},
};

// Bell-shaped, unless they tie.
Floats make_logits(const LogitsCase& test) {
  Floats logits = noise(1, int64_t{test.rows} * test.vocabulary, test.spread);
  const Floats more = noise(2, static_cast<int64_t>(logits.size()), test.spread);
  float* logit = logits.data();
  for (const float addend : more) {
    *logit = test.mean + (test.ties ? std::round(*logit) : *logit + 0.937F * addend);
    ++logit;
  }
  return logits;
}

const std::vector<Sampling> kSettings = {
    {.temperature = 0.8F, .top_k = 50, .top_p = 0.9F, .min_p = 0.02F, .seed = 1ULL << 63},
    {.temperature = 0},
    {.temperature = 1},
    {.temperature = 0.6F},
    {.temperature = 1e-3F},
    {.top_k = 1},
    {.temperature = 3, .top_k = 5},
    {.temperature = 3, .top_k = 900},
    {.top_k = 1 << 30},
    {.top_p = 0.3F},
    {.temperature = 5, .top_p = 0.8F},
    {.top_p = 1e-6F},
    {.temperature = 2, .top_k = 20, .top_p = 0.52F},
    {.min_p = 0.3F},
    {.min_p = 1},
};

std::vector<TokenId> run_sampling(const LogitsCase& test, const Target& target) {
  const Floats logits = make_logits(test);
  Sampler sampler(target, logits, test.vocabulary);
  std::vector<TokenId> tokens = sampler.sample(kSettings);
  std::ranges::copy(sampler.sample(kSettings, 200), back_inserter(tokens));
  EXPECT_TRUE(sampler.logits() == logits);
  return tokens;
}

constexpr int kTopCounts[] = {0, 5, LogprobsWanted::kMaxTop};

std::vector<Candidate> run_scoring(LogitsCase test, const Target& target) {
  test.rows = std::min(test.rows, 3);
  Sampler sampler(target, make_logits(test), test.vocabulary);
  std::vector<TokenId> targets = {test.vocabulary - 1, 0, test.vocabulary / 2};
  targets.resize(test.rows);
  std::vector<Candidate> scores;
  for (const int top_count : kTopCounts) {
    std::ranges::copy(sampler.score(targets, std::min(top_count, test.vocabulary)),
                      back_inserter(scores));
  }
  return scores;
}

using Logits = CaseTest<LogitsCase>;
SAPWOOD_CASES_ON_FAST_TARGETS(Logits, kLogitsCases);

// Rounding may turn a near tie, or move a token across the edge of top-p.
TEST_P(Logits, GiveTheDrawsOfTheReference) {
  const std::vector<TokenId>& expected = reference_result(run_sampling);
  const std::vector<TokenId> actual = run_sampling(test_case(), target());
  std::vector<std::string> differences;
  for (size_t draw = 0; draw < expected.size(); ++draw) {
    if (actual[draw] != expected[draw]) {
      differences.push_back(sapwood::format("setting {}: {} for {}",
                                            draw % test_case().rows % kSettings.size(),
                                            actual[draw], expected[draw]));
    }
  }
  EXPECT_LE(differences.size(), expected.size() / 100) << join(differences, "\n");
}

TEST_P(Logits, GiveTheScoresOfTheReference) {
  const std::vector<Candidate>& expected = reference_result(run_scoring);
  const std::vector<Candidate> actual = run_scoring(test_case(), target());
  for (size_t index = 0; index < expected.size(); ++index) {
    ASSERT_EQ(actual[index].token, expected[index].token) << "at " << index;
    ASSERT_NEAR(actual[index].logprob, expected[index].logprob, 1e-4) << "at " << index;
  }
}

using Draws = TargetTest;
SAPWOOD_ON_ALL_TARGETS(Draws);

TEST_P(Draws, GreedyTakesTheLowestIdAmongEquals) {
  constexpr int kVocabulary = 70001;
  const std::vector<std::vector<TokenId>> peaks = {
      {0, 70000}, {70000}, {5, 6}, {1023, 1024, 2047}, {40000, 33, 65569}};
  Floats logits = noise(1, kVocabulary * 5, 1, -3);
  for (size_t row = 0; row < peaks.size(); ++row) {
    for (const TokenId token : peaks[row]) {
      logits[row * kVocabulary + token] = -1;
    }
  }
  EXPECT_EQ(Sampler(GetParam(), logits, kVocabulary).sample({{.temperature = 0}}),
            std::vector<TokenId>({0, 70000, 5, 1023, 33}));
}

TEST_P(Draws, AreValidIdsWhateverTheLogits) {
  constexpr int kVocabulary = 1003;
  const int rows = static_cast<int>(kSettings.size());
  for (const float odd : {kNan, -kNan, kInfinity, -kInfinity, 3e38F}) {
    for (const int period : {1, 7}) {
      Floats row = noise(1, kVocabulary);
      for (int token = 0; token < kVocabulary; token += period) {
        row[token] = odd;
      }
      Sampler sampler(GetParam(), repeat(row, rows), kVocabulary);
      std::vector<TokenId> tokens = sampler.sample(kSettings);
      for (const Candidate& candidate : sampler.score(std::vector<TokenId>(rows), 5)) {
        tokens.push_back(candidate.token);
      }
      EXPECT_GE(std::ranges::min(tokens), 0) << odd << " every " << period;
      EXPECT_LT(std::ranges::max(tokens), kVocabulary) << odd << " every " << period;
    }
  }
}

TEST_P(Draws, FollowTheFilteredSoftmax) {
  constexpr int kRows = 250;
  constexpr int kRounds = 16;
  const Floats shares = {0.05F, 0.3F, 0, 0.1F, 0.2F, 0.02F, 0.1F, 0.23F};
  const std::vector<std::pair<Sampling, std::set<TokenId>>> kept_tokens = {
      {{}, {0, 1, 3, 4, 5, 6, 7}},
      {{.temperature = 2}, {0, 1, 3, 4, 5, 6, 7}},
      {{.top_k = 2}, {1, 7}},
      {{.top_k = 4}, {1, 7, 4, 3, 6}},  // the fourth and fifth tie
      {{.top_p = 0.6F}, {1, 7, 4}},
      {{.top_p = 0.75F}, {1, 7, 4, 3, 6}},
      {{.top_k = 3, .top_p = 0.6F}, {1, 7}},  // of the mass that top-k kept
      {{.min_p = 0.5F}, {1, 7, 4}},
      {{.temperature = 0.5F, .min_p = 0.5F}, {1, 7}},
  };
  Floats logits(shares.size());
  std::ranges::transform(shares, logits.begin(), [](float share) { return std::log(share) + 3; });
  Sampler sampler(GetParam(), repeat(logits, kRows), static_cast<int>(shares.size()));

  for (const auto& [sampling, kept] : kept_tokens) {
    std::map<TokenId, int> counts;
    for (int round = 0; round < kRounds; ++round) {
      for (const TokenId token : sampler.sample({sampling}, round)) {
        ASSERT_TRUE(kept.contains(token)) << token << " for " << testing::PrintToString(kept);
        ++counts[token];
      }
    }
    double total = 0;
    for (const TokenId token : kept) {
      total += std::pow(shares[token], 1 / sampling.temperature);
    }
    for (const TokenId token : kept) {
      const double mean =
          kRows * kRounds * std::pow(shares[token], 1 / sampling.temperature) / total;
      EXPECT_NEAR(counts[token], mean, 4 * std::sqrt(mean)) << testing::PrintToString(kept);
    }
  }
}

TEST_P(Draws, AreScoredByTheLogSoftmax) {
  const Floats shares = {0.1F, 0.4F, 0.1F, 0.15F, 0.25F};
  Floats logits(shares.size());
  std::ranges::transform(shares, logits.begin(), [](float share) { return std::log(share) + 90; });
  const std::vector<Candidate> scores = Sampler(GetParam(), logits, 5).score({3}, 5);
  const std::vector<TokenId> expected = {3, 1, 4, 3, 0, 2};
  for (size_t index = 0; index < expected.size(); ++index) {
    EXPECT_EQ(scores[index].token, expected[index]);
    EXPECT_NEAR(scores[index].logprob, std::log(shares[expected[index]]), 1e-4);
  }
}

using Adjusting = TargetTest;
SAPWOOD_ON_ALL_TARGETS(Adjusting);

TEST_P(Adjusting, PenaltiesThenBiasesThenMasksChangeOnlyTheirOwnRow) {
  constexpr size_t kSize = 5003;
  constexpr size_t kStride = 5024;
  constexpr TokenId kLast = kSize - 1;
  Floats row = noise(3, kSize);
  row[7] = 3;
  row[8] = -3;
  row[2048] = 1;
  row[kLast] = 6;  // so it is every slot's last token
  Sampler sampler(GetParam(), repeat(row, 4), kSize);
  const Sampling penalized{
      .temperature = 0, .penalties = {.repetition = 1.5F, .frequency = 0.5F, .presence = -0.25F}};
  sampler.sample({penalized, {.temperature = 0}, penalized, {.temperature = 0}});

  std::vector<Tally> tallies(4 * kStride);
  for (size_t slot = 0; slot < 4; ++slot) {
    tallies[slot * kStride + 7] = kInPrompt;
    tallies[slot * kStride + 8] = kInPrompt | 2;
  }
  tallies[kStride + kLast] = kMostCounted;
  std::vector<Tally> expected_tallies = tallies;
  expected_tallies[3 * kStride + kLast] = 1;
  std::vector<uint32_t> masks(2 * kStride / 32, ~0U);
  masks[kStride / 32] = ~(1U << 9 | 1U << 31);

  const Floats actual =
      sampler.adjust({{.mask = 1, .first_bias = 1, .bias_count = 3, .counts_last_token = 1},
                      {.counts_last_token = 1},
                      {.mask = 0, .counts_last_token = 1},
                      {.bias_count = 1}},
                     {{2048, TokenBias::kBan}, {7, 10}, {9, 1e30F}, {2048, -2}}, masks, tallies);
  Floats expected = repeat(row, 4);
  expected[7] = 12;
  expected[9] = expected[31] = -kInfinity;
  expected[2048] = -1;
  expected[kLast] = 3.75F;
  expected[8] = expected[2 * kSize + 8] = -5.25F;
  expected[2 * kSize + 7] = 2;
  expected[2 * kSize + kLast] = 4.25F - 0.5F * kMostCounted;
  expected[3 * kSize + 2048] = TokenBias::kBan;
  EXPECT_EQ(actual, expected);
  EXPECT_EQ(tallies, expected_tallies);
  EXPECT_EQ(sampler.logits(), repeat(row, 4));
}

TEST_P(Adjusting, ABannedTokenIsDrawnOnlyIfTheMaskLeavesNoOther) {
  Floats row(3000, -kInfinity);
  row[2500] = TokenBias::kBan;
  std::vector<Sampling> settings = kSettings;
  settings.push_back({.temperature = 1e-5F, .top_k = 5, .top_p = 0.5F});
  const int rows = static_cast<int>(settings.size());
  EXPECT_EQ(Sampler(GetParam(), repeat(row, rows), 3000).sample(settings), std::vector(rows, 2500));
  row[17] = -30;
  EXPECT_EQ(Sampler(GetParam(), repeat(row, rows), 3000).sample(settings), std::vector(rows, 17));
}

TEST_P(Adjusting, WatchedTokensScoreAsTargetsDo) {
  constexpr int kWidth = 40;
  Sampler sampler(GetParam(), noise(4, 2000, 8), 1000);
  std::vector<TokenId> watched(size_t{2} * kWidth);
  std::ranges::generate(watched, [token = 0]() mutable { return (token += 333) % 1000; });
  const Floats logprobs = sampler.score_watched(watched);
  for (const int column : {0, 1, kWidth - 1}) {
    const std::vector<Candidate> scores =
        sampler.score({watched[column], watched[kWidth + column]}, 0);
    EXPECT_NEAR(logprobs[column], scores[0].logprob, 1e-5);
    EXPECT_NEAR(logprobs[kWidth + column], scores[1].logprob, 1e-5);
  }
}

}  // namespace
}  // namespace sapwood
