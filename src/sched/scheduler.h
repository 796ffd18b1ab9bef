// Decides what every step computes. A pure state machine: it has no thread, clock, device or I/O,
// so the same calls always give the same plans and progress.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "format/cache_layout.h"
#include "sched/options.h"
#include "step/plan.h"
#include "step/progress.h"
#include "step/request.h"

namespace sapwood {

struct SchedulerLoad {
  int running_requests = 0;
  int waiting_requests = 0;
  int64_t used_tokens = 0;    // in pages that running requests hold
  int64_t cached_tokens = 0;  // in pages that only the prefix cache holds
};

// The loop around it:
//
//   while (auto plan = scheduler.plan()) executor.launch(*plan);
//   if (scheduler.steps_in_flight() > 0) scheduler.complete(executor.wait_for_oldest());
//   for (Progress& progress : scheduler.take_progress()) deliver(progress);
//
// If `plan` gives nothing and no step is in flight, the scheduler is idle.
class Scheduler {
 public:
  Scheduler(const CacheLayout& layout, const StepLimits& limits, const SchedulerOptions& options);
  ~Scheduler();

  // The most positions that the context and the pools allow one sequence. The last sampled token is
  // never fed, so a request fits if prompt + max(max_new_tokens, 1) - 1 is at most this. It is 0 if
  // a pool is too small for any request.
  int max_sequence_tokens() const;

  // The request must fit, have a prompt, and have an id that no unfinished request has.
  void submit(Request request);

  // Both end a request at once, and do nothing if it has ended. `stop` reports a normal stop: it is
  // for conditions that only the caller can see, such as stop strings.
  void abort(RequestId id);
  void stop(RequestId id);

  // The next step; nothing if the pipeline is full or no row can run until a step completes.
  std::optional<StepPlan> plan();

  // Takes the result of the oldest step in flight.
  void complete(StepResult result);

  // What requests have gained since the last call, in order. A request may appear more than once.
  std::vector<Progress> take_progress();

  // Empties the prefix cache. Returns false, and does nothing, if requests are running or waiting.
  bool flush_cache();

  int steps_in_flight() const;
  bool idle() const;  // no request, and no step in flight
  SchedulerLoad load() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace sapwood
