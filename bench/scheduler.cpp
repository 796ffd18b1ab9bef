// Times the scheduler alone: planning a step of 256 requests, completing one, and taking the
// progress. The server is saturated, so requests keep ending and others keep being admitted.
#include "sched/scheduler.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <deque>
#include <vector>

#include "base/arithmetic.h"

namespace sapwood {
namespace {

constexpr int kSlots = 256;
constexpr int kQueued = 256;
constexpr int kPromptTokens = 128;
constexpr int kMeanOutputTokens = 128;
constexpr int kTimedSteps = 2000;

using Clock = std::chrono::steady_clock;

class Workload {
 public:
  Workload(int page_tokens, int pool_tokens, const SchedulerOptions& options)
      : scheduler_({.page_tokens = page_tokens, .groups = {{}}},
                   {.slots = kSlots,
                    .step_tokens = 8192,
                    .context_tokens = 8192,
                    .pages = {pool_tokens / page_tokens}},
                   options) {}

  int64_t cached_tokens() const { return scheduler_.load().cached_tokens; }

  // Returns the microseconds that the scheduler took.
  double step() {
    while (scheduler_.load().waiting_requests < kQueued) {
      submit();
    }
    const Clock::time_point start = Clock::now();
    std::optional<StepPlan> plan = scheduler_.plan();
    Clock::duration taken = Clock::now() - start;
    if (plan) {
      results_.push_back(answer(*plan));
    }
    if (!plan || results_.size() == 2) {
      const Clock::time_point resumed = Clock::now();
      scheduler_.complete(std::move(results_.front()));
      scheduler_.take_progress();
      taken += Clock::now() - resumed;
      results_.pop_front();
    }
    return std::chrono::duration<double, std::micro>(taken).count();
  }

 private:
  int draw(int bound) { return static_cast<int>(random_bits(0, draws_++) % bound); }

  void submit() {
    Request request{.id = RequestId(requests_++),
                    .prompt = std::vector<TokenId>(kPromptTokens),
                    .max_new_tokens = kMeanOutputTokens / 2 + draw(kMeanOutputTokens)};
    std::generate(request.prompt.begin(), request.prompt.end(), [&] { return draw(100'000); });
    scheduler_.submit(std::move(request));
  }

  StepResult answer(const StepPlan& plan) {
    StepResult result{.id = plan.id};
    for (const StepRow& row : plan.rows) {
      result.rows.push_back({row.slot, row.generation, row.samples ? 1 : 0});
      if (row.samples) {
        result.tokens.push_back(draw(100'000));
      }
    }
    return result;
  }

  Scheduler scheduler_;
  std::deque<StepResult> results_;
  int64_t requests_ = 0;
  uint64_t draws_ = 0;
};

void measure(const char* policy_name, SchedulePolicy policy, int page_tokens, int pool_tokens) {
  Workload workload(page_tokens, pool_tokens, {.policy = policy});
  // Long enough to fill the pool twice, so that every timed step evicts from a well-mixed tree.
  for (int step = 0; step < pool_tokens / kSlots; ++step) {
    workload.step();
  }
  std::vector<double> times(kTimedSteps);
  std::generate(times.begin(), times.end(), [&] { return workload.step(); });
  std::sort(times.begin(), times.end());
  std::printf("%-10s %11d %13lld %9.1f %9.1f\n", policy_name, page_tokens,
              static_cast<long long>(workload.cached_tokens()), times[kTimedSteps / 2],
              times[kTimedSteps * 99 / 100]);
}

}  // namespace
}  // namespace sapwood

int main() {
  using sapwood::SchedulePolicy;
  constexpr int kSmallPool = 96 << 10;
  constexpr int kLargePool = 1088 << 10;
  std::printf("policy     page_tokens cached_tokens median_us    p99_us\n");
  for (const int page_tokens : {1, 16, 64}) {
    for (const int pool_tokens : {kSmallPool, kLargePool}) {
      sapwood::measure("fcfs", SchedulePolicy::kFirstCome, page_tokens, pool_tokens);
    }
  }
  sapwood::measure("lpm", SchedulePolicy::kLongestPrefix, 16, kLargePool);
  sapwood::measure("dfs-weight", SchedulePolicy::kHeaviestBranch, 16, kLargePool);
}
