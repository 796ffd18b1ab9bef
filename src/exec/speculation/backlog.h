// Lets a whole draft model sleep while its drafts are not wanted, since following every step would
// cost its share of the target's time. Its tokens are only noted, and it reads them when it wakes.
//
// The notes are in the cache, where a prefix hit may bring them too. The host knows only which
// slots may have some, and asks the device before their next round.
#pragma once

#include <chrono>
#include <memory>
#include <span>
#include <vector>

#include "exec/speculation/passes.h"

namespace sapwood {

class Backlog {
 public:
  // Null if the draft cannot sleep. It can if all its layers keep whole sequences as plain rows, on
  // ranks that all see the same positions.
  static std::unique_ptr<Backlog> make(Backend& backend, const SpeculationPasses& passes,
                                       const Runner& runner, const StepResources& resources,
                                       MemoryPlan& memory);
  Backlog(Backend& backend, const SpeculationPasses& passes, const Runner& runner,
          const StepResources& resources, MemoryPlan& memory);

  // Sees every plan, after any `catch_up` for it.
  void track(const StepPlan& plan, bool is_asleep);
  // After the last tracked step, unless that was a round, and after the draft's pass over it.
  void note(const Batch& step, bool is_asleep) const;

  // What `catch_up` is expected to take in all.
  double waking_seconds(const StepPlan& plan) const;
  // Has the draft read one step's worth of what the plan's rows have left unread, and waits for the
  // device if they may have. Returns whether they are ready for a round.
  bool catch_up(const StepPlan& plan);
  // The time spent on that since the last call, from which later estimates learn.
  double take_seconds();

 private:
  using Clock = std::chrono::steady_clock;

  struct Tenant {
    uint32_t generation = 0;
    int start = 0;  // of its last row
    bool may_have_notes = false;
    int noted_tokens = 0;  // of its own steps
  };

  // On the device, and in staging memory.
  struct Lists {
    Lists(Arena arena, const RunnerLimits& limits);

    UnreadRun* runs;
    BatchRow* rows;
    TokenId* tokens;
    int64_t bytes;
  };

  Batch batch_for(const BatchShape& shape) const;
  NotePlane plane() const;
  std::vector<UnreadRun> find_unread(std::span<const SlotId> slots) const;
  int read(std::span<const UnreadRun> runs, int most_tokens) const;

  Backend& backend_;
  const SpeculationPasses& passes_;
  const Runner& runner_;
  const StepResources& resources_;
  Allocation memory_;
  Allocation staging_;
  Lists device_;
  Lists staged_;
  std::unique_ptr<Fence> fence_;

  std::vector<Tenant> tenants_;  // by slot
  bool step_may_follow_notes_ = false;
  double seconds_per_token_ = 0;
  double spent_seconds_ = 0;
  int64_t read_tokens_ = 0;  // in that time
};

}  // namespace sapwood
