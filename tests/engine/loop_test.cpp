// The loop, the mailbox and the transcriber around the real scheduler, on the test's own thread.
#include "engine/loop.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <map>
#include <random>

#include "base/utf8.h"

namespace sapwood {
namespace {

constexpr TokenId kEnd = 256;  // special; every other token is one byte

std::vector<TokenId> tokens_of(std::string_view text) {
  std::vector<TokenId> tokens;
  for (const unsigned char byte : text) {
    tokens.push_back(byte == '$' ? kEnd : byte);
  }
  return tokens;
}

class ByteTokenizer final : public Tokenizer {
 public:
  ByteTokenizer() {
    for (int byte = 0; byte < kEnd; ++byte) {
      pieces_.emplace_back(1, static_cast<char>(byte));
    }
    pieces_.emplace_back("<end>");
  }

  std::vector<TokenId> encode(std::string_view text, bool) const override {
    return tokens_of(text);
  }
  std::string decode(std::span<const TokenId>, bool) const override { SAPWOOD_UNREACHABLE(); }
  std::string_view token_bytes(TokenId token) const override { return pieces_[token]; }
  bool is_special(TokenId token) const override { return token == kEnd; }
  std::optional<TokenId> find_token(std::string_view) const override { return std::nullopt; }
  std::optional<TokenId> eos_token() const override { return kEnd; }
  int size() const override { return kEnd + 1; }

 private:
  std::vector<std::string> pieces_;
};

const ByteTokenizer kTokenizer;

// Transcribes `text` in groups of random sizes, then ends it for its length.
Chunk transcribe(const Generation& generation, std::string_view text, std::mt19937& random) {
  Transcriber transcriber(generation, &kTokenizer);
  Chunk whole;
  while (!whole.finish) {
    const size_t count = std::min<size_t>(random() % 5, text.size());
    Progress progress{.tokens = tokens_of(text.substr(0, count))};
    for (const TokenId token : progress.tokens) {
      progress.output_scores.push_back({.token = token});
    }
    text.remove_prefix(count);
    if (text.empty()) {
      progress.finish = FinishReason::kLength;
    }
    Chunk chunk = transcriber.transcribe(progress);
    EXPECT_TRUE(is_valid_utf8(chunk.text));
    whole.append(chunk);
  }
  return whole;
}

TEST(Transcriber, TextTokensAndScoresEndAlikeHoweverTokensAreGrouped) {
  struct Case {
    Generation generation;
    std::string output;
    std::string text;
    size_t tokens;
    Finish finish;
  };
  const Request stops_at_end{.stop_tokens = {kEnd}};
  const Finish by_length{.reason = FinishReason::kLength};
  const std::vector<Case> cases{
      {{}, "né 🦜", "né 🦜", 8, by_length},
      {{}, "cut \xf0\x9f", "cut \uFFFD", 6, by_length},
      {{}, "a$b", "ab", 3, by_length},
      {{.skip_special_tokens = false}, "a$b", "a<end>b", 3, by_length},
      {{.stop_strings = {"stop"}}, "a stop here", "a ", 6, {.stop_string = "stop"}},
      {{.stop_strings = {"stop"}}, "a stop", "a ", 6, {.stop_string = "stop"}},
      {{.stop_strings = {"stop"}}, "a sto", "a sto", 5, by_length},
      {{.stop_strings = {"stop"}, .keep_stop = true}, "stop!", "stop", 4, {.stop_string = "stop"}},
      {{.stop_strings = {"abcd", "bc"}}, "abc", "a", 3, {.stop_string = "bc"}},
      {{.request = {.stop_tokens = {'.'}}}, "one. two", "one", 4, {.stop_token = '.'}},
      {{.request = {.stop_tokens = {'.'}}, .keep_stop = true}, "a.b", "a.", 2, {.stop_token = '.'}},
      {{.request = stops_at_end, .stop_strings = {"stop"}}, "st$op", "st", 3, {.stop_token = kEnd}},
      {{.request = stops_at_end, .skip_special_tokens = false}, "a$", "a", 2, {.stop_token = kEnd}},
  };
  std::mt19937 random(1);
  for (const Case& expected : cases) {
    SCOPED_TRACE(expected.output);
    for (int trial = 0; trial < 50; ++trial) {
      const Chunk whole = transcribe(expected.generation, expected.output, random);
      ASSERT_EQ(whole.text, expected.text);
      ASSERT_EQ(whole.tokens, tokens_of(expected.output.substr(0, expected.tokens)));
      ASSERT_EQ(whole.output_scores.size(), expected.tokens);
      ASSERT_EQ(whole.finish->reason, expected.finish.reason);
      ASSERT_EQ(whole.finish->stop_token, expected.finish.stop_token);
      ASSERT_EQ(whole.finish->stop_string, expected.finish.stop_string);
    }
  }
}

// A model that says the next letter of the alphabet. It adds 'L' to `trace` for each launch and
// 'C' for each step collected.
class AlphabetExecutor final : public Executor {
 public:
  explicit AlphabetExecutor(std::string& trace) : trace_(trace) {}

  const Backend& backend() const override { SAPWOOD_UNREACHABLE(); }
  const std::vector<std::string>& kernels() const override { SAPWOOD_UNREACHABLE(); }
  std::vector<DeviceCache> device_caches() override { SAPWOOD_UNREACHABLE(); }
  const CacheLayout& layout() const override { return layout_; }
  const StepLimits& limits() const override { return limits_; }
  int64_t cache_tokens() const override { return 1024; }

  void resume() override { SAPWOOD_UNREACHABLE(); }

  std::span<uint32_t> launch(const StepPlan& plan) override {
    trace_ += 'L';
    StepResult& result = in_flight_.emplace_back(StepResult{.id = plan.id});
    size_t fed = 0;
    for (const StepRow& row : plan.rows) {
      TokenId& last = last_tokens_[row.slot.value];
      fed += row.token_count;
      last = row.token_count > 0 ? plan.tokens[fed - 1] : last;
      result.rows.push_back({row.slot, row.generation, row.samples ? 1 : 0});
      if (row.samples) {
        last = last == 'z' ? 'a' : last + 1;
        result.tokens.push_back(last);
      }
    }
    return {};
  }

  StepResult collect() override {
    trace_ += 'C';
    StepResult result = in_flight_.front();
    in_flight_.pop_front();
    return result;
  }

 private:
  std::string& trace_;
  CacheLayout layout_{.page_tokens = 4, .groups = {{.planes = {{"keys", "bytes", 4, 1}}}}};
  StepLimits limits_{.slots = 2, .step_tokens = 16, .context_tokens = 256, .pages = {256}};
  std::map<int, TokenId> last_tokens_;
  std::deque<StepResult> in_flight_;
};

// The mailbox closes when every request has ended. Delivered text joins the trace.
class LoopTest : public testing::Test {
 protected:
  Status submit(const std::vector<Generation>& generations) {
    std::vector<Submission> submissions;
    for (Generation generation : generations) {
      const size_t index = replies.size() + submissions.size();
      generation.request.id = RequestId(static_cast<int64_t>(index));
      const ChunkSink sink = [this, index](const Chunk& chunk) { receive(index, chunk); };
      submissions.push_back(
          {generation.request, std::make_unique<Outlet>(generation, &kTokenizer, sink)});
    }
    Status status = mailbox.submit(std::move(submissions));
    replies.resize(replies.size() + (status ? generations.size() : 0));
    return status;
  }

  static Generation continuing(std::string_view prompt, int max_new_tokens) {
    return {.request = {.prompt = tokens_of(prompt), .max_new_tokens = max_new_tokens}};
  }

  void run(int pipeline_depth, bool on_host) {
    AlphabetExecutor executor(trace);
    Scheduler scheduler(executor.layout(), executor.limits(), {.pipeline_depth = pipeline_depth});
    Loop(mailbox, scheduler, executor, on_host).run();
    EXPECT_TRUE(scheduler.idle());
    EXPECT_EQ(mailbox.load().used_tokens, 0);
  }

  Mailbox mailbox{/*max_queued_requests=*/4};
  std::vector<Chunk> replies;
  std::string trace;
  std::function<void(const Chunk&)> on_chunk = [](const Chunk&) {};

 private:
  void receive(size_t index, const Chunk& chunk) {
    EXPECT_FALSE(replies[index].finish) << "a chunk came after the last";
    replies[index].append(chunk);
    trace += chunk.text;
    on_chunk(chunk);
    if (std::ranges::all_of(replies, [](const Chunk& reply) { return reply.finish.has_value(); })) {
      EXPECT_EQ(mailbox.load().running_requests + mailbox.load().waiting_requests, 0);
      mailbox.close();
    }
  }
};

TEST_F(LoopTest, ADeviceGetsItsNextStepBeforeTextIsMade) {
  ASSERT_TRUE(submit({continuing("a", 4)}));
  run(/*pipeline_depth=*/2, /*on_host=*/false);
  EXPECT_EQ(trace, "LLCLbCLcCdCe");
}

TEST_F(LoopTest, AHostDeliversBeforeItComputesTheNextStep) {
  ASSERT_TRUE(submit({continuing("a", 3)}));
  run(/*pipeline_depth=*/1, /*on_host=*/true);
  EXPECT_EQ(trace, "LCbLCcLCd");
}

TEST_F(LoopTest, AStopStringDropsTheStepsInFlightAndSparesOtherRequests) {
  Generation stopping = continuing("a", 200);
  stopping.stop_strings = {"de"};
  ASSERT_TRUE(submit({stopping, continuing("k", 8), continuing("u", 2), continuing("p", 0)}));
  run(/*pipeline_depth=*/2, /*on_host=*/false);
  EXPECT_EQ(replies[0].text, "bc");
  EXPECT_EQ(replies[0].tokens, tokens_of("bcde"));
  EXPECT_EQ(replies[1].text, "lmnopqrs");
  EXPECT_EQ(replies[2].text, "vw");
  EXPECT_EQ(replies[3].finish->reason, FinishReason::kLength);
  EXPECT_LT(std::ranges::count(trace, 'L'), 20);
}

TEST_F(LoopTest, AnAbortEndsARequestOnceWhetherQueuedRunningOrGone) {
  ASSERT_TRUE(submit({continuing("a", 200), continuing("a", 200), continuing("a", 20)}));
  mailbox.abort(RequestId(0));
  on_chunk = [this](const Chunk&) { mailbox.abort(RequestId(replies[1].tokens.size() >= 3)); };
  run(/*pipeline_depth=*/2, /*on_host=*/false);
  EXPECT_EQ(replies[0].finish->reason, FinishReason::kAbort);
  EXPECT_TRUE(replies[0].tokens.empty());
  EXPECT_EQ(replies[1].finish->reason, FinishReason::kAbort);
  EXPECT_LT(replies[1].tokens.size(), 6);
  EXPECT_EQ(replies[2].tokens.size(), 20);
}

TEST_F(LoopTest, ClosingGivesEverySinkItsLastChunkAndRefusesMore) {
  ASSERT_TRUE(submit(std::vector(4, continuing("a", 200))));
  on_chunk = [this](const Chunk&) { mailbox.close(); };
  run(/*pipeline_depth=*/2, /*on_host=*/false);
  for (const Chunk& reply : replies) {
    ASSERT_TRUE(reply.finish);
    EXPECT_EQ(reply.finish->reason, FinishReason::kAbort);
  }
  EXPECT_EQ(submit({continuing("a", 1)}).error().kind, ErrorKind::kUnavailable);
}

TEST_F(LoopTest, AFullQueueTakesAllOfABatchOrNone) {
  ASSERT_TRUE(submit(std::vector(3, continuing("a", 2))));
  EXPECT_EQ(submit(std::vector(2, continuing("a", 2))).error().kind, ErrorKind::kUnavailable);
  EXPECT_EQ(mailbox.load().waiting_requests, 3);
  EXPECT_FALSE(mailbox.flush_cache());
  ASSERT_TRUE(submit({continuing("a", 2)}));
  run(/*pipeline_depth=*/1, /*on_host=*/true);
  EXPECT_EQ(std::ranges::count(trace, 'c'), 4);
}

}  // namespace
}  // namespace sapwood
