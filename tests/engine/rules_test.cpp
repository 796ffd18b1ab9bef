// The engine's pure decisions: its set-up, and which requests it takes.
#include <gtest/gtest.h>

#include <cmath>
#include <functional>

#include "engine/requests/validation.h"
#include "engine/setup/generation_config.h"
#include "engine/setup/setup.h"
#include "support/startup.h"

namespace sapwood {
namespace {

constexpr int kModelContext = 4096;

Setup with_gpu(const EngineOptions& options) {
  return choose_setup(options, kModelContext, [](int) -> Status { return Ok{}; });
}

Setup without_gpu(const EngineOptions& options) {
  return choose_setup(options, kModelContext, [](int) -> Status { return invalid("no driver"); });
}

TEST(Setup, AutoPicksTheGpuIfItCanRunTheModel) {
  EXPECT_EQ(with_gpu({}).device, Device::kCuda);
  EXPECT_EQ(without_gpu({}).device, Device::kCpu);
  EXPECT_EQ(with_gpu({.precision = Precision::kFloat32}).device, Device::kCpu);
  EXPECT_EQ(with_gpu({.device = Device::kRef}).device, Device::kRef);
  EXPECT_EQ(with_gpu({.precision = Precision::kFloat16}).executor.backend.dtype, DType::kBF16);
}

TEST(Setup, WhatCannotBeMetIsRefusedWithItsReason) {
  EXPECT_TRUE(refuses([] { without_gpu({.device = Device::kCuda}); }, {"no driver"}));
  EXPECT_TRUE(refuses([] { with_gpu({.device = Device::kCuda, .precision = Precision::kFloat32}); },
                      {"float32"}));
  EXPECT_TRUE(refuses([] { with_gpu({.context_tokens = kModelContext + 1}); }, {"4096"}));
  EXPECT_TRUE(refuses([] { with_gpu({.page_tokens = 24}); }, {"--page-size"}));
}

TEST(Setup, OnlyAGpuOverlapsStepsUnlessTold) {
  EXPECT_EQ(with_gpu({}).scheduler.pipeline_depth, 2);
  EXPECT_EQ(with_gpu({.disable_overlap = true}).scheduler.pipeline_depth, 1);
  EXPECT_EQ(without_gpu({}).scheduler.pipeline_depth, 1);
  EXPECT_EQ(without_gpu({.overlap_on_host = true}).scheduler.pipeline_depth, 2);
}

TEST(Setup, AStepObeysBothTokenLimitsAndHasATokenForEveryRow) {
  const auto step_tokens = [](const EngineOptions& options) {
    return with_gpu(options).executor.backend.max_tokens;
  };
  EXPECT_EQ(step_tokens({}), 8192);
  EXPECT_EQ(step_tokens({.chunk_tokens = 32768}), 32768);
  EXPECT_EQ(step_tokens({.max_prefill_tokens = 1000}), 1000);
  EXPECT_EQ(step_tokens({.chunk_tokens = -1, .max_prefill_tokens = 20000}), 20000);
  EXPECT_FALSE(with_gpu({.chunk_tokens = -1}).scheduler.chunked_prefill);

  const ExecutorOptions small = with_gpu({.chunk_tokens = 32, .max_running_requests = 99}).executor;
  EXPECT_EQ(small.backend.max_rows, 32);
  EXPECT_EQ(small.max_graph_rows, 32);
  EXPECT_EQ(with_gpu({.disable_graphs = true}).executor.max_graph_rows, 0);
}

TEST(GenerationConfig, JoinsTheEosIdsOfBothFilesAndChecksTheDefaults) {
  const TemporaryFolder folder;
  const Config config(Json::object({{"eos_token_id", 2}}), "config.json");
  EXPECT_EQ(GenerationConfig::read(folder.path(), config).eos_tokens, std::vector{2});

  folder.write("generation_config.json",
               R"({"eos_token_id": [7, 9], "temperature": 0.5, "top_k": -1, "top_p": null})");
  const GenerationConfig read = GenerationConfig::read(folder.path(), config);
  EXPECT_EQ(read.eos_tokens, (std::vector{2, 7, 9}));
  EXPECT_EQ(read.sampling.temperature, 0.5);
  EXPECT_EQ(read.sampling.top_k, 0);
  EXPECT_EQ(read.sampling.top_p, 1);

  folder.write("generation_config.json", R"({"top_p": 7})");
  EXPECT_TRUE(refuses([&] { GenerationConfig::read(folder.path(), config); },
                      {"generation_config.json: top_p"}));
}

const ModelInfo kModel{.vocabulary = 50, .context_tokens = 32, .max_prompt_tokens = 32};

Generation plain() {
  return {.request = {.prompt = {1, 2, 3}, .max_new_tokens = 4}};
}

TEST(Validation, EveryIdCountAndRangeIsCheckedAndBlamed) {
  const std::vector<std::pair<std::string, std::function<void(Generation&)>>> faults{
      {"prompt", [](Generation& g) { g.request.prompt.clear(); }},
      {"prompt", [](Generation& g) { g.request.prompt.resize(33); }},
      {"prompt", [](Generation& g) { g.request.prompt[1] = 50; }},
      {"prompt", [](Generation& g) { g.request.prompt[2] = -1; }},
      {"max_tokens", [](Generation& g) { g.request.max_new_tokens = -1; }},
      {"stop_token_ids", [](Generation& g) { g.request.stop_tokens = {50}; }},
      {"stop_token_ids", [](Generation& g) { g.request.stop_tokens.resize(kMaxStopTokens + 1); }},
      {"stop", [](Generation& g) { g.stop_strings.resize(kMaxStopStrings + 1); }},
      {"stop", [](Generation& g) { g.stop_strings.emplace_back(kMaxStopStringBytes + 1, 'x'); }},
      {"temperature", [](Generation& g) { g.request.sampling.temperature = -1; }},
      {"temperature", [](Generation& g) { g.request.sampling.temperature = INFINITY; }},
      {"top_k", [](Generation& g) { g.request.sampling.top_k = -2; }},
      {"top_p", [](Generation& g) { g.request.sampling.top_p = 0; }},
      {"top_p", [](Generation& g) { g.request.sampling.top_p = NAN; }},
      {"min_p", [](Generation& g) { g.request.sampling.min_p = 1.5; }},
      {"top_logprobs", [](Generation& g) { g.request.logprobs.top_count = 65; }},
      {"logprob_start_len", [](Generation& g) { g.request.logprobs.prompt_start = 4; }},
      {"cache_salt", [](Generation& g) { g.request.cache_salt.resize(kMaxCacheSaltBytes + 1); }},
  };
  EXPECT_TRUE(check_generation(plain(), kModel, /*has_tokenizer=*/true));
  for (const auto& [param, spoil] : faults) {
    Generation generation = plain();
    spoil(generation);
    const Status status = check_generation(generation, kModel, /*has_tokenizer=*/true);
    ASSERT_FALSE(status) << param;
    EXPECT_EQ(status.error().param, param);
    EXPECT_EQ(status.error().kind, ErrorKind::kInvalid);
  }
}

TEST(Validation, StopStringsNeedATokenizer) {
  Generation generation = plain();
  generation.stop_strings = {"x"};
  EXPECT_FALSE(check_generation(generation, kModel, /*has_tokenizer=*/false));
}

TEST(Validation, AnOverLongPromptIsToldTheLimitThatBinds) {
  Generation generation = plain();
  generation.request.prompt.resize(40);
  ModelInfo model = kModel;
  EXPECT_TRUE(check_generation(generation, model, true)
                  .error()
                  .message.ends_with("context length is 32 tokens"));
  model.max_prompt_tokens = 16;
  EXPECT_TRUE(check_generation(generation, model, true)
                  .error()
                  .message.ends_with("cache holds is 16 tokens"));
}

Request normalized(Generation generation) {
  normalize_generation(generation, kModel, std::vector{8, 9});
  return generation.request;
}

TEST(Normalizing, TheTokenLimitIsClampedButNeverToNothing) {
  for (const int prompt_tokens : {1, 20, 32}) {
    const Request request = normalized(
        {.request = {.prompt = std::vector<TokenId>(prompt_tokens), .max_new_tokens = 1 << 30}});
    EXPECT_EQ(request.max_new_tokens, 33 - prompt_tokens);
  }
}

TEST(Normalizing, IgnoreEosSparesOnlyTheRequestsOwnStopTokens) {
  Generation generation = plain();
  generation.request.stop_tokens = {5};
  EXPECT_EQ(normalized(generation).stop_tokens, (std::vector{5, 8, 9}));
  generation.ignore_eos = true;
  EXPECT_EQ(normalized(generation).stop_tokens, std::vector{5});
}

TEST(Normalizing, KernelsSeeOneWayToSayGreedyOrOff) {
  const auto sampling = [](Sampling given) {
    return normalized({.request = {.prompt = {1}, .sampling = given}}).sampling;
  };
  EXPECT_EQ(sampling({.temperature = 1e-7F}).temperature, 0);
  EXPECT_EQ(sampling({.top_k = 1}).temperature, 0);
  EXPECT_EQ(sampling({.top_k = 50}).top_k, 0);
  EXPECT_EQ(sampling({.temperature = 0.01F, .top_k = 49}).top_k, 49);
  const Request wide = normalized({.request = {.prompt = {1}, .logprobs = {.top_count = 64}}});
  EXPECT_EQ(wide.logprobs.top_count, 50);
}

}  // namespace
}  // namespace sapwood
