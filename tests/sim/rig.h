// The real scheduler, joined to the fake executor. After every event it checks the scheduler's
// books, and that what each request has been told so far is the start of its solo run.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "sched/scheduler.h"
#include "sim/fake_executor.h"
#include "sim/fake_tiers.h"

namespace sapwood::sim {

struct Scene {
  CacheLayout layout;
  StepLimits limits;
  SchedulerOptions options;
  bool host_starts_empty = false;
};

constexpr Retention kKeepAll;
constexpr Retention window_of(int tokens) {
  return {Retention::Kind::kWindow, tokens};
}
constexpr Retention snapshot_every(int tokens) {
  return {Retention::Kind::kSnapshot, tokens};
}

// Pages of 16 tokens, and more of everything than a small test needs.
Scene roomy(const std::vector<Retention>& retentions = {kKeepAll});

// The first `shared` tokens are the same in every prompt; the next is `variant`.
std::vector<TokenId> prompt_of(int length, int variant = 0, int shared = 0);

class Rig {
 public:
  explicit Rig(const Scene& scene);

  // Events. Requests are numbered from 0 in the order of submission.
  int submit(Request request, Handoff handoff = Handoff::kNone);
  void end(int request, FinishReason reason);
  bool flush();
  std::optional<StepPlan> launch();
  void complete();
  void retract_all();
  void grow_host(const std::vector<int>& usable_pages);
  void set_storage(const std::optional<StoragePolicy>& policy);
  void tick(double seconds);
  void finish_transfer(TransferId id, const FakeTiers::Faults& faults);
  void abandon_transfer(TransferId id);  // it is still to be finished
  void finish_oldest_transfer(const FakeTiers::Faults& faults = {});

  // Runs an engine's loop until the scheduler is idle and every transfer has ended, and returns
  // the plans.
  std::vector<StepPlan> run(const FakeTiers::Faults& faults = {});
  // Runs one more request to its end.
  const Progress& serve(Request request);

  const Scheduler& scheduler() const { return scheduler_; }
  const Scene& scene() const { return scene_; }
  FakeTiers& tiers() { return tiers_; }
  const FakeTiers& tiers() const { return tiers_; }
  int requests() const { return static_cast<int>(accounts_.size()); }
  // The fold of a request's reports.
  const Progress& told(int request) const { return accounts_[request].told; }
  static int request_of(const StepRow& row) { return static_cast<int>(row.request.value); }

  // Whether a new scheduler answers the events so far in the very same way.
  bool replays_exactly() const;

 private:
  struct Account {
    Request request;
    Progress solo;
    Progress told;
    std::optional<FinishReason> ended_by_caller;
    int first_flushes = -1;  // before its first row
    int last_flushes = -1;   // before its last
  };

  // What a scheduler gives back for one event.
  struct Answer {
    std::optional<StepPlan> plan;
    bool flushed = false;
    std::vector<Progress> progress;
    std::vector<Transfer> transfers;
  };

  using Event = std::function<void(Scheduler&, Answer&)>;

  static Answer play(const Event& event, Scheduler& scheduler, uint64_t& digest);
  Answer apply(Event event);
  void check_rows(const StepPlan& plan);
  void fold(const Progress& progress);
  void check_end(const Account& account) const;
  int shareable_tokens(const Account& account) const;

  Scene scene_;
  Scheduler scheduler_;
  FakeExecutor executor_;
  FakeTiers tiers_;
  bool has_had_storage_ = false;
  std::vector<Account> accounts_;
  int flushes_ = 0;
  std::vector<Event> log_;
  uint64_t digest_ = 0;  // of all answers
};

}  // namespace sapwood::sim
