// The parts of `sapwood bench` that decide its figures.
#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <set>

#include "cli/bench/http_client.h"
#include "cli/bench/report.h"
#include "support/startup.h"

namespace sapwood::cli::bench {
namespace {

using std::chrono::seconds;

// Ends its oldest request whenever it is waited for: a token after 100 s, then two more after 10.
class ScriptedTarget final : public Target {
 public:
  const TargetInfo& info() const override { return info_; }

  void send(Prompt prompt) override {
    open_.emplace_back(prompt.request, Clock::now());
    most_open = std::max(most_open, open_.size());
    prompts.push_back(std::move(prompt));
  }

  std::vector<Arrival> receive(Clock::time_point deadline) override {
    if (open_.empty() || deadline <= Clock::now()) {
      return {};
    }
    const auto [request, sent] = open_.front();
    open_.pop_front();
    return {{request, 1, false, sent + seconds(100), {request}, 8},
            {request, 2, true, sent + seconds(110), {7, 7}}};
  }

  std::vector<Prompt> prompts;
  size_t most_open = 0;

 private:
  TargetInfo info_{"model", "place", 1000};
  std::deque<std::pair<int, Clock::time_point>> open_;
};

constexpr Workload kWorkload{.input_tokens = 20, .output_tokens = 3, .requests = 7};

TEST(Workload, KeepsExactlyItsConcurrencyOpen) {
  Workload workload = kWorkload;
  for (const int limit : {1, 3, 100}) {
    ScriptedTarget target;
    workload.max_concurrency = limit;
    run_workload(workload, target);
    EXPECT_EQ(target.most_open, std::min(limit, workload.requests));
    EXPECT_EQ(target.prompts.size(), workload.requests);
  }
}

TEST(Workload, ASeedRepeatsThePromptsButNeverTheirCacheSalt) {
  ScriptedTarget first;
  ScriptedTarget second;
  run_workload(kWorkload, first);
  run_workload(kWorkload, second);
  std::set<std::vector<TokenId>> distinct;
  for (int index = 0; index < kWorkload.requests; ++index) {
    const Prompt& prompt = first.prompts[index];
    EXPECT_EQ(prompt.tokens, second.prompts[index].tokens);
    EXPECT_NE(prompt.cache_salt, second.prompts[index].cache_salt);
    EXPECT_LT(std::ranges::max(prompt.tokens), 1000);
    distinct.insert(prompt.tokens);
  }
  EXPECT_EQ(distinct.size(), kWorkload.requests);
}

TEST(Workload, TokensThatComeTogetherShareTheirWait) {
  ScriptedTarget target;
  const Timings timings = run_workload(kWorkload, target);
  EXPECT_EQ(timings.between_tokens, std::vector<float>(14, 5));
  ASSERT_EQ(timings.to_first_token.size(), 7);
  EXPECT_GE(timings.to_first_token[0], 100);
  EXPECT_NEAR(timings.end_to_end[0] - timings.to_first_token[0], 10, 1e-3);
}

TEST(Workload, ATurnResendsItsHistoryAfterAllOtherConversationsHadTheirs) {
  Workload workload = kWorkload;
  workload.turns = 3;
  workload.max_concurrency = 2;
  ScriptedTarget target;
  const Json report = make_report(target.info(), workload, run_workload(workload, target));
  ASSERT_EQ(target.prompts.size(), 21);
  for (int index = 7; index < 21; ++index) {
    std::vector<TokenId> history = target.prompts[index - 7].tokens;
    history.insert(history.end(), {index % 7, 7, 7});
    const std::vector<TokenId>& tokens = target.prompts[index].tokens;
    ASSERT_EQ(tokens.size(), history.size() + 20);
    EXPECT_EQ(std::vector(tokens.begin(), tokens.end() - 20), history);
  }
  const Json& last = report["turns"].as_array().at(2);
  EXPECT_EQ(last["prompt_len"].as_integer(), 66);
  EXPECT_DOUBLE_EQ(last["cache_hit_rate"].as_number(), 8.0 / 66);
  EXPECT_NEAR(report["input_tokens_per_s"].as_number() * report["duration_s"].as_number(),
              7 * (20 + 43 + 66), 1e-6);
  EXPECT_NE(format_report(report).find("12.1%"), std::string::npos);
}

TEST(Workload, AShortReplyGivesNoFigures) {
  ScriptedTarget target;
  EXPECT_TRUE(refuses([&] { run_workload({.output_tokens = 4}, target); }, {"3 of 4 tokens"}));
}

TEST(Report, GivesThroughputAndInterpolatedPercentiles) {
  const Timings timings{.duration = 2, .to_first_token = {4, 1, 3, 2, 10}, .end_to_end = {1}};
  const Json report = make_report({"model", "place"}, kWorkload, timings);
  EXPECT_EQ(report["input_tokens_per_s"].as_number(), 70);
  EXPECT_EQ(report["output_tokens_per_s"].as_number(), 10.5);
  const Json& first = report["time_to_first_token_ms"];
  EXPECT_DOUBLE_EQ(first["mean"].as_number(), 4000);
  EXPECT_DOUBLE_EQ(first["p50"].as_number(), 3000);
  EXPECT_DOUBLE_EQ(first["p90"].as_number(), 7600);
  EXPECT_DOUBLE_EQ(first["max"].as_number(), 10000);
  EXPECT_TRUE(report["time_between_tokens_ms"].is_null());
  EXPECT_NE(format_report(report).find("7600.00"), std::string::npos);
}

TEST(ResponseReader, ReadsEveryFramingInPiecesOfAnySize) {
  for (const std::string_view framed : {
           "Transfer-Encoding: chunked\r\n\r\n3\r\none\r\na;x=y\r\n\r\ntwo\nmore\r\n0\r\n\r\n",
           "content-LENGTH: 13\r\n\r\none\r\ntwo\nmore",
           "Connection: close\r\n\r\none\r\ntwo\nmore",
       }) {
    const std::string bytes = sapwood::format("HTTP/1.1 201 Created\r\n{}", framed);
    for (size_t piece = 1; piece <= bytes.size(); ++piece) {
      ResponseReader reader;
      for (size_t offset = 0; offset < bytes.size(); offset += piece) {
        ASSERT_TRUE(reader.feed(bytes.substr(offset, piece)));
      }
      ASSERT_TRUE(reader.feed_end());
      ASSERT_EQ(reader.status(), 201);
      ASSERT_EQ(reader.body(), "one\r\ntwo\nmore");
    }
  }
}

TEST(ResponseReader, RefusesWhatIsNotHttpOrIsCutShort) {
  EXPECT_FALSE(ResponseReader().feed("SSH-2.0\r\n"));
  EXPECT_FALSE(ResponseReader().feed("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nz\r\n"));
  ResponseReader reader;
  ASSERT_TRUE(reader.feed("HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nfour"));
  EXPECT_FALSE(reader.feed_end());
}

TEST(Events, OnlyWholeLinesCountAndTextCannotFakeTheCount) {
  std::string events =
      "data: {\"completion_tokens\": 1}\n\n"
      "data: {\"completion_tokens\":2,\"text\":\"\\\"completion_tokens\\\":99\"}\n\n"
      "data: {\"completion_tokens\":1";
  EXPECT_EQ(take_completion_tokens(events), 2);
  EXPECT_EQ(take_completion_tokens(events), std::nullopt);
  events += "2}\n\ndata: [DONE]\n\n";
  EXPECT_EQ(take_completion_tokens(events), 12);
  EXPECT_EQ(events, "");
}

TEST(Url, SplitsIntoHostPortAndPath) {
  const auto parts = [](std::string_view text) {
    const Result<Url> url = Url::parse(text);
    return url ? sapwood::format("{} {} {}", url->host, url->port, url->base_path) : "refused";
  };
  EXPECT_EQ(parts("http://127.0.0.1:30000/"), "127.0.0.1 30000 ");
  EXPECT_EQ(parts("localhost/llm/a"), "localhost 80 /llm/a");
  EXPECT_EQ(parts("http://[::1]:8"), "::1 8 ");
  EXPECT_EQ(parts("http://[::1]"), "::1 80 ");
  EXPECT_EQ(parts("https://localhost"), "refused");
  EXPECT_EQ(parts("http://:80"), "refused");
}

}  // namespace
}  // namespace sapwood::cli::bench
