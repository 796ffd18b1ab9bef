// Moves whole pages between the device and the host pool, with a queue for each direction. It is
// used on the thread that drives the device.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "ops/device_cache.h"
#include "step/plan.h"
#include "step/transfer.h"
#include "tiers/host_pool.h"
#include "tiers/work_queue.h"

namespace sapwood {

class PageMover {
 public:
  struct Methods {
    CopyMethod backup = CopyMethod::kDirect;
    CopyMethod restore = CopyMethod::kKernel;
  };

  // `on_done` is called on another thread.
  PageMover(DeviceCache device, const HostPool& host, const Methods& methods,
            std::function<void(TransferResult)> on_done);

  // What the host pool must be pinned for.
  const CopyQueue& queue() const { return *restores_; }

  void back_up(const Transfer& backup);
  // Calls it on another thread, once the backups that have been started are done.
  void after_backups(std::function<void()> call) { waiter_.post(std::move(call)); }
  // No later plan may name the backup.
  void forget(TransferId backup) { backup_marks_.erase(backup); }

  // Starts the restores of the plan that is launched next, and has its step wait where it must.
  void prepare(const StepPlan& plan);

 private:
  DeviceCache device_;
  const HostPool& host_;
  std::function<void(TransferResult)> on_done_;
  std::unique_ptr<CopyQueue> backups_;
  std::unique_ptr<CopyQueue> restores_;
  std::map<TransferId, std::shared_ptr<CopyMark>> backup_marks_;
  std::vector<std::unique_ptr<CopyMark>> layer_marks_;
  WorkQueue waiter_{1};
};

}  // namespace sapwood
