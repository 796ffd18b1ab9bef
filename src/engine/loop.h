// The engine's thread: from the mailbox through the scheduler to the executor, and back to sinks.
// It decides nothing; it only orders the work so that the device is never kept waiting.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "engine/mailbox.h"
#include "engine/replicas/lockstep.h"
#include "engine/requests/mask_workers.h"
#include "engine/throughput_log.h"
#include "exec/executor.h"
#include "sched/scheduler.h"

namespace sapwood {

class Loop {
 public:
  // With `on_host`, the executor computes on this thread.
  Loop(Mailbox& mailbox, Scheduler& scheduler, Executor& executor, bool on_host,
       TieredCache* tiers = nullptr);

  // Returns once the mailbox is closed and every sink has had its last chunk.
  void run();

  // Before `run`, or from a chore. With no executor, requests are held as by a pause.
  void set_executor(Executor* executor);
  void set_weight_version(const std::string& version) { weight_version_ = version; }
  // Before `run`, for one of several attention groups.
  void join(Lockstep& lockstep) { lockstep_.emplace(lockstep, mailbox_); }

 private:
  bool idle() const;
  bool is_held() const { return pause_ != Pause::kNone || executor_ == nullptr || awaits_groups_; }
  bool is_behind() const { return lockstep_ && lockstep_->is_behind(); }
  void read_mail();
  void submit(Submission submission);
  void abort(RequestId id);
  void do_chore();
  void pause(Pause wanted);
  void launch_steps();
  void launch_step(const StepPlan& plan);
  void supply_rows(const StepPlan& plan);
  void run_empty_step();
  void collect_empty_step();
  void start_transfers();
  void send_masks();
  void complete_step();
  void take_progress();
  void deliver_progress();
  void publish_load(bool awaits_pages = false);

  Mailbox& mailbox_;
  Scheduler& scheduler_;
  Executor* executor_;
  bool on_host_;
  TieredCache* tiers_;
  std::optional<Lockstep::Member> lockstep_;
  bool has_empty_step_ = false;  // in flight
  bool awaits_groups_ = false;   // for its chore
  ThroughputLog throughput_;
  // By request id, until the last chunk has been delivered.
  std::unordered_map<int64_t, std::unique_ptr<Outlet>> outlets_;
  std::vector<Progress> undelivered_;
  Pause pause_ = Pause::kNone;
  bool closed_ = false;
  std::string weight_version_;
  std::optional<Chore> chore_;
  std::map<RequestId, Request> behind_chore_;

  // Of the newest step, while it waits for them.
  std::span<uint32_t> masks_;
  std::vector<MaskedRow> masked_rows_;
  MaskWorkers mask_workers_;
};

}  // namespace sapwood
