// Routing and experts on every back end.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "ops/device.h"

namespace sapwood {
namespace {

using Score = RouteSpec::Score;
using Ids = std::vector<int32_t>;

struct Routed {
  Ids experts;
  Floats weights;
};

Routed route_on(const Target& target, RouteSpec spec, const Floats& logits, const Floats& bias) {
  const int pairs = static_cast<int>(logits.size()) / spec.logits() * spec.slots();
  Device device(target, {});
  spec.bias = bias.empty() ? nullptr : device->load_floats(bias);
  const auto op = device->bind_route(spec);
  device->finish_loading();
  const Routing routing{device.zeros<int32_t>(pairs), device.zeros<float>(pairs)};
  op->run(device.put_tensor(logits, DType::kF32, spec.logits(), /*gap=*/3), routing);
  return {device.read(routing.experts, pairs), device.read(routing.weights, pairs)};
}

Floats logits_of_sigmoids(Floats scores) {
  std::ranges::transform(scores, scores.begin(), [](float p) { return std::log(p / (1 - p)); });
  return scores;
}

using RouteRule = TargetTest;
SAPWOOD_ON_ALL_TARGETS(RouteRule);

TEST_P(RouteRule, BiasChoosesButDoesNotWeigh) {
  const RouteSpec spec{.experts = 4,
                       .chosen = 2,
                       .score = Score::kSigmoid,
                       .renormalize = true,
                       .scale = 2,
                       .shared = 2,
                       .shared_gate = true};
  const Routed routed =
      route_on(GetParam(), spec, logits_of_sigmoids({0.5, 0.2, 0.6, 0.4, 0.3}), {0, 0.7F, 0, 0});
  EXPECT_EQ(routed.experts, (Ids{1, 2, 4, 5}));
  EXPECT_TRUE(all_close(routed.weights, Floats{0.5, 1.5, 0.3, 0.3}, 4, 1e-5));
}

TEST_P(RouteRule, AGroupIsRankedByItsLeaders) {
  const Floats logits = logits_of_sigmoids({0.1, 0.9, 0.2, 0.6, 0.1, 0.7});
  RouteSpec spec{.experts = 6, .chosen = 2, .score = Score::kSigmoid, .groups = 2};
  EXPECT_EQ(route_on(GetParam(), spec, logits, {}).experts, (Ids{1, 2}));
  spec.group_leaders = 2;
  EXPECT_EQ(route_on(GetParam(), spec, logits, {}).experts, (Ids{5, 3}));
}

TEST_P(RouteRule, TheFirstOfEqualsWins) {
  Floats logits(80);
  logits[70] = logits[38] = 1;
  EXPECT_EQ(route_on(GetParam(), {.experts = 80, .chosen = 4}, logits, {}).experts,
            (Ids{38, 70, 0, 1}));
}

TEST_P(RouteRule, BrokenLogitsStillGiveDistinctExperts) {
  for (const Score score : {Score::kSoftmax, Score::kSigmoid}) {
    for (const float broken : {NAN, INFINITY, -INFINITY}) {
      const RouteSpec spec{40, 8, score, nullptr, /*groups=*/4, /*chosen_groups=*/1, 2};
      const Ids experts = route_on(GetParam(), spec, Floats(40, broken), {}).experts;
      const std::set distinct(experts.begin(), experts.end());
      EXPECT_EQ(distinct.size(), 8);
      EXPECT_TRUE(*distinct.begin() >= 0 && *distinct.rbegin() < 40);
    }
  }
}

struct RouteCase {
  std::string name;
  RouteSpec spec;
};

const std::vector<RouteCase> kRouteCases = {
    {"mixtral", {.experts = 8, .chosen = 2, .renormalize = true}},
    {"qwen2", {.experts = 60, .chosen = 4, .shared = 4, .shared_gate = true}},
    {"qwen3_next", {.experts = 512, .chosen = 10, .renormalize = true, .shared = 1}},
    {"deepseek_v2", {.experts = 160, .chosen = 6, .groups = 8, .chosen_groups = 3, .scale = 16}},
    {"deepseek_v3", {256, 8, Score::kSigmoid, nullptr, 8, 4, 2, true, 2.5F, 1}},
    {"largest", {1024, 32, Score::kSigmoid, nullptr, 32, 5, 2}},
};

Routed run_route(const RouteCase& test, const Target& target) {
  const RandomFill fill{.seed = 1, .spread = 4};
  Floats logits(size_t{21} * test.spec.logits());
  std::ranges::generate(logits, [&, count = 0]() mutable { return fill.at(count++); });
  const bool biased = test.spec.score == Score::kSigmoid;
  return route_on(target, test.spec, logits, biased ? noise(2, test.spec.experts, 0.2F) : Floats{});
}

using Route = CaseTest<RouteCase>;
SAPWOOD_CASES_ON_FAST_TARGETS(Route, kRouteCases);

TEST_P(Route, MatchesTheReference) {
  const Routed& expected = reference_result(run_route);
  const Routed actual = run_route(test_case(), target());
  EXPECT_EQ(actual.experts, expected.experts);
  EXPECT_TRUE(all_close(actual.weights, expected.weights, test_case().spec.slots(), 1e-5));
}

constexpr Activation kRelu2{.kind = Activation::Kind::kRelu2};
constexpr Activation kClamped{.limit = 0.5F, .slope = 1.702F, .up_offset = 1};

using DenseActivation = TargetTest;
SAPWOOD_ON_ALL_TARGETS(DenseActivation);

TEST_P(DenseActivation, FollowsItsFormula) {
  constexpr int kRows = 3;
  constexpr int kWidth = 1032;
  for (const Activation& activation : {kRelu2, kClamped, {Activation::Kind::kGeluTanh}}) {
    const int columns = activation.projections() * kWidth;
    const Floats input = noise(1, int64_t{kRows} * columns);
    Floats expected;
    for (int index = 0; index < kRows * kWidth; ++index) {
      const float* first = &input[index / kWidth * columns + index % kWidth];
      if (const float x = *first; activation.kind == Activation::Kind::kGeluTanh) {
        const float slope = std::tanh(0.7978846F * (x + 0.044715F * x * x * x));
        expected.push_back(x / 2 * (1 + slope) * first[kWidth]);
        continue;
      }
      const float gate = std::min(*first, 0.5F);
      expected.push_back(activation.gated() ? gate / (1 + std::exp(-1.702F * gate)) *
                                                  (std::clamp(first[kWidth], -0.5F, 0.5F) + 1)
                                            : std::max(*first, 0.0F) * *first);
    }
    Device device(GetParam(), {});
    const auto op = device->bind_activation(activation);
    device->finish_loading();
    const Tensor output = device.blank_tensor(device->activation_dtype(), kRows, kWidth);
    op->run(device.put_tensor(input, output.dtype, columns, /*gap=*/8), output);
    EXPECT_TRUE(all_close(device.read_tensor(output), expected, kWidth, 4e-3));
  }
}

struct ExpertsOptions {
  Activation activation;
  bool norm = true;
  bool bias = false;
  bool accumulate = true;
  // Enough for each kernel to be chosen, and for several passes on the CPU.
  std::vector<int> tokens = {1, 2, 5, 37, 300};
  HeldExperts held{};  // if partial
};

struct ExpertsCase {
  std::string name;
  int experts;
  int slots;
  int width;
  int inner_width;
  ExpertsOptions options;
};

const std::vector<ExpertsCase> kExpertsCases = {
    {"swiglu", 8, 2, 256, 128, {}},
    {"many_small_experts", 130, 9, 72, 40, {.accumulate = false}},
    {"deep", 3, 2, 2312, 24, {.tokens = {1, 3, 70}}},
    {"wide_inside", 3, 2, 24, 1320, {.norm = false, .tokens = {1, 3, 70}}},
    {"clamped_with_bias", 6, 4, 264, 136, {kClamped, true, true, true, {1, 4, 37, 2100}}},
    {"relu2", 5, 3, 136, 264, {kRelu2, true, false, false, {1, 4, 37, 2100}}},
    {"some_experts", 16, 3, 136, 72, {.accumulate = false, .held = {4, 5, 16}}},
    {"only_unchosen_experts", 8, 2, 72, 40, {.tokens = {1, 300}, .held = {0, 1, 8}}},
};

// Tokens repeat after this many, so that the reference has few to compute.
constexpr int kPeriod = 37;

template <class T>
std::vector<T> repeated(std::vector<T> period, int tokens) {
  std::vector<T> values(period.size() / kPeriod * tokens);
  for (size_t index = 0; index < values.size(); ++index) {
    values[index] = period[index % period.size()];
  }
  return values;
}

// Every token has the last expert, as if it were shared, and none has the first.
Ids choose_experts(const ExpertsCase& test) {
  Ids chosen;
  for (int token = 0; token < kPeriod; ++token) {
    Ids others(test.experts - 2);
    std::iota(others.begin(), others.end(), 1);
    std::ranges::sort(others, {}, [&](int expert) { return random_bits(token, expert); });
    chosen.insert(chosen.end(), others.begin(), others.begin() + test.slots - 1);
    chosen.push_back(test.experts - 1);
  }
  return chosen;
}

ExpertsSpec make_spec(const ExpertsCase& test, Device& device) {
  const ExpertsOptions& options = test.options;
  ExpertsSpec spec{.activation = options.activation,
                   .slots = test.slots,
                   .max_tokens = options.tokens.back(),
                   .first_expert = options.held.first,
                   .layer_experts = options.held.layer_count};
  const int held = options.held.is_partial() ? options.held.count : test.experts;
  uint64_t seed = 10;
  const auto matrix = [&](int rows, int columns) {
    const float spread = std::sqrt(3.0F / static_cast<float>(columns));
    return WeightSource::from_noise("expert", {rows, columns}, {++seed, 0, spread});
  };
  for (int index = 0; index < held; ++index) {
    ExpertWeights& expert = spec.experts.emplace_back();
    while (expert.projections.size() < options.activation.projections()) {
      expert.projections.push_back(matrix(test.inner_width, test.width));
    }
    expert.down = matrix(test.width, test.inner_width);
  }
  if (options.bias) {
    spec.projection_bias = device->load_floats(noise(1, 2 * test.experts * test.inner_width, 0.3F));
    spec.down_bias = device->load_floats(noise(2, test.experts * test.width, 0.3F));
  }
  return spec;
}

// One output for each of the case's token counts.
std::vector<Floats> run_experts(const ExpertsCase& test, const Target& target) {
  const ExpertsOptions& options = test.options;
  Device device(target, {});
  const Norm norm{options.norm ? device->load_floats(noise(3, test.width, 0.3F, 1)) : nullptr,
                  0.1F};
  const auto op = device->bind_experts(make_spec(test, device));
  device->finish_loading();

  std::vector<Floats> results;
  for (const int tokens : options.tokens) {
    const auto rows = [&](uint64_t seed, float spread, DType dtype) {
      return device.put_tensor(repeated(noise(seed, kPeriod * test.width, spread), tokens), dtype,
                               test.width, /*gap=*/8);
    };
    const Tensor output = rows(4, 0.1F, DType::kF32);
    op->run({rows(5, 2, options.norm ? DType::kF32 : device->activation_dtype()),
             norm,
             {device.put(repeated(choose_experts(test), tokens)),
              device.put(repeated(noise(6, kPeriod * test.slots, 0.4F, 0.5F), tokens))},
             output,
             options.accumulate});
    results.push_back(device.read_tensor(output));
  }
  return results;
}

Floats run_one_period(ExpertsCase test, const Target& target) {
  test.options.tokens = {kPeriod};
  return run_experts(test, target).front();
}

using Experts = CaseTest<ExpertsCase>;
SAPWOOD_CASES_ON_FAST_TARGETS(Experts, kExpertsCases);

TEST_P(Experts, MatchTheReferenceAndThemselves) {
  const ExpertsCase& test = test_case();
  const std::vector<Floats> results = run_experts(test, target());
  // In bfloat16, the input, the inner values and each expert's output are rounded.
  const double tolerance = target().dtype == DType::kF32 ? 1e-4 : 2.5e-2;
  for (const Floats& actual : results) {
    const int tokens = static_cast<int>(actual.size()) / test.width;
    EXPECT_TRUE(all_close(actual, repeated(reference_result(run_one_period), tokens), test.width,
                          tolerance))
        << "with " << tokens << " tokens";
  }
  EXPECT_TRUE(run_experts(test, target()) == results);
}

}  // namespace
}  // namespace sapwood
