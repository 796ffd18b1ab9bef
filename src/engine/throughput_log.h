// One log line every few seconds while the engine is busy.
#pragma once

#include <chrono>
#include <cstdint>

#include "sched/scheduler.h"
#include "step/plan.h"

namespace sapwood {

class ThroughputLog {
 public:
  explicit ThroughputLog(int64_t cache_tokens) : cache_tokens_(cache_tokens) {}

  // Begins a new period, so that idle time is not counted.
  void restart();

  void count(const StepPlan& plan);
  void count(const StepResult& result);

  void write_if_due(const Scheduler& scheduler);

 private:
  using Clock = std::chrono::steady_clock;

  struct Period {
    Clock::time_point start = Clock::now();
    int64_t steps = 0;
    int64_t prefill_tokens = 0;
    int64_t output_tokens = 0;
  };

  int64_t cache_tokens_;
  Period period_;
};

}  // namespace sapwood
