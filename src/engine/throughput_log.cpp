#include "engine/throughput_log.h"

#include <iterator>

#include "base/log.h"

namespace sapwood {

void ThroughputLog::restart() {
  period_ = {};
}

void ThroughputLog::count(const StepPlan& plan) {
  period_.prefill_tokens += std::ssize(plan.tokens);
}

void ThroughputLog::count(const StepResult& result) {
  period_.output_tokens += std::ssize(result.tokens);
  ++period_.steps;
}

void ThroughputLog::write_if_due(const Scheduler& scheduler) {
  constexpr double kPeriodSeconds = 5;
  const double seconds = std::chrono::duration<double>(Clock::now() - period_.start).count();
  if (seconds < kPeriodSeconds) {
    return;
  }
  const SchedulerLoad load = scheduler.load();
  log_info(
      "prefill {:.0f} tok/s, output {:.1f} tok/s, {:.2f} ms a step, {} running, {} waiting, "
      "cache {:.0f}% in use",
      period_.prefill_tokens / seconds, period_.output_tokens / seconds,
      1000 * seconds / period_.steps, load.running_requests, load.waiting_requests,
      100.0 * load.used_tokens / cache_tokens_);
  restart();
}

}  // namespace sapwood
