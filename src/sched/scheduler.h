// Decides what every step computes. A pure state machine: it has no thread, clock, device or I/O,
// so the same calls always give the same plans and progress.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "format/cache_layout.h"
#include "sched/forecast.h"
#include "sched/options.h"
#include "sched/paged_cache.h"
#include "sched/prefetcher.h"
#include "sched/sequence.h"
#include "sched/waiting_queue.h"
#include "step/plan.h"
#include "step/progress.h"
#include "step/request.h"
#include "step/transfer.h"

namespace sapwood {

struct SchedulerLoad {
  int running_requests = 0;
  int waiting_requests = 0;
  int64_t used_tokens = 0;    // in pages that running requests hold
  int64_t cached_tokens = 0;  // in pages that only the prefix cache holds
  HostTier::Usage host;
};

// The loop around it:
//
//   while (auto plan = scheduler.plan()) executor.launch(*plan);
//   if (scheduler.steps_in_flight() > 0) scheduler.complete(executor.wait_for_oldest());
//   for (Progress& progress : scheduler.take_progress()) deliver(progress);
//
// If `plan` gives nothing and no step is in flight, the scheduler is idle, or all its requests wait
// for storage. A plan's `after_backup` may be among the transfers that are yet to be taken.
class Scheduler {
 public:
  Scheduler(const CacheLayout& layout, const StepLimits& limits, const SchedulerOptions& options);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;

  // The most positions that the context and the pools allow one sequence. The last sampled token is
  // never fed, so a request fits if prompt + max(max_new_tokens, 1) - 1 is at most this. It is 0 if
  // a pool is too small for any request.
  int max_sequence_tokens() const { return max_sequence_tokens_; }

  // The request must fit, have a prompt, and have an id that no unfinished request has.
  void submit(Request request);

  // Both end a request at once, and do nothing if it has ended. `stop` reports a normal stop: it is
  // for conditions that only the caller can see, such as stop strings.
  void abort(RequestId id) { end_early(id, FinishReason::kAbort); }
  void stop(RequestId id) { end_early(id, FinishReason::kStop); }

  // The next step; nothing if the pipeline is full or no row can run until a step completes.
  std::optional<StepPlan> plan();

  // Takes the result of the oldest step in flight.
  void complete(StepResult result);

  // What requests have gained since the last call, in order. A request may appear more than once.
  std::vector<Progress> take_progress();

  // Sends every running request back to the queue, with its output.
  void retract_all();

  // Empties the prefix cache on device and host. Returns false, and does nothing, if requests run.
  bool flush_cache();

  // The host's pools start empty. This says how many pages of each have become usable.
  void grow_host(std::span<const int> usable_pages) { cache_.host().grow(usable_pages); }
  void set_write_policy(WritePolicy policy) { cache_.host().set_write_policy(policy); }
  // Attaches a store that holds anything or nothing; with no policy, detaches it.
  void set_storage(const std::optional<StoragePolicy>& policy);

  // Says that a request, which is yet to be submitted, sends its prompt's pages to a peer or gets
  // them from one. It then computes whatever does not come.
  void announce(RequestId id, Handoff handoff);

  // The transfers to start, in order. Any event may ask for more.
  std::vector<Transfer> take_transfers() { return cache_.host().take_transfers(); }
  void finish_transfer(const TransferResult& result);
  int transfers_in_flight() const { return cache_.host().transfers_in_flight(); }

  // Sets the time, which only prefetches heed. As of the last `plan`, a tick at the next deadline
  // may let a request go on.
  void tick(double seconds) { prefetcher_.set_time(seconds); }
  std::optional<double> next_deadline() const { return prefetcher_.next_deadline(); }

  int steps_in_flight() const { return static_cast<int>(in_flight_.size()); }
  bool idle() const { return sequences_.empty() && in_flight_.empty(); }
  SchedulerLoad load() const;

  // Recounts every page, node and slot, and aborts if one is lost or wrongly shared. Slow.
  void check_invariants() const;

 private:
  // A slot is free, running a sequence, or draining: its sequence has left, and it keeps its lease
  // until the rows in flight have completed.
  struct Slot {
    Sequence* sequence = nullptr;
    uint32_t generation = 0;
    int confirmed_tokens = 0;  // positions known to be cached
    int planned_tokens = 0;    // at most this many are, once the rows in flight have run
    int unsure_tokens = 0;     // of those, the drafts
    int rows_in_flight = 0;
    int samples_in_flight = 0;  // rows that sample
    bool decoding = false;      // a row has sampled, so the executor has a token to continue from
    StepId last_step;
  };

  struct RowInFlight {
    SlotId slot;
    int token_count = 0;
    bool samples = false;
  };

  // A plan in the making.
  struct Draft {
    StepPlan plan;
    int spare_tokens = 0;
    bool has_prefill = false;
    bool short_of_pages = false;
  };

  // Rows, in scheduler.cpp.
  void plan_decoding(SlotId id, Draft& draft);
  void plan_known_tokens(SlotId id, Draft& draft);
  void add_row(SlotId id, StepRow row, Draft& draft);
  static void describe_sample(const Slot& slot, StepRow& row, StepPlan& plan);
  void complete_row(StepId step, const RowInFlight& row, RowResult& result,
                    std::span<const TokenId> samples);
  void end_early(RequestId id, FinishReason reason);
  void finish(Sequence& sequence, FinishReason reason);

  int prompt_pace() const;  // in tier_events.cpp

  // Slots, in admission.cpp.
  void preempt();
  void admit_waiting(Draft& draft);
  Forecast forecast_running() const;
  Demand demand_of(SlotId id) const;
  bool pools_can_hold(const Sequence& sequence, int hit_pages, Forecast& forecast) const;
  bool has_room_for_adapter(const Sequence& sequence) const;
  bool prefix_is_coming(const Sequence& sequence, std::span<const SlotId> prefilling) const;
  SlotId occupy_slot(Sequence& sequence, int hit_pages, StepPlan& plan);
  bool retract_for(SlotId needy, StepId step);
  void retract_last();
  void vacate_slot(Sequence& sequence);
  void free_if_drained(SlotId id);
  int draining_slots() const;

  CacheLayout layout_;
  StepLimits limits_;
  SchedulerOptions options_;
  PagedCache cache_;
  Prefetcher prefetcher_;
  int max_sequence_tokens_;
  GrowthEstimate growth_;

  std::map<RequestId, Sequence> sequences_;
  std::map<RequestId, Handoff> announced_;
  int64_t offered_tokens_ = 0;  // of all sequences
  int64_t arrivals_ = 0;
  WaitingQueue waiting_;
  std::vector<Slot> slots_;
  std::vector<Lease> leases_;    // one for each slot
  std::vector<SlotId> running_;  // by falling priority, then in the order of admission
  std::vector<SlotId> free_slots_;

  StepId next_step_{0};
  std::deque<std::vector<RowInFlight>> in_flight_;
  std::vector<Progress> progress_;
};

}  // namespace sapwood
