// Moves whole pages between the ranks' devices and the host pool, with a queue for each rank and
// direction. It is used on the thread that drives the devices.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "ops/device_cache.h"
#include "step/plan.h"
#include "step/transfer.h"
#include "tiers/host_pool.h"
#include "tiers/page_map.h"
#include "tiers/work_queue.h"

namespace sapwood {

class PageMover {
 public:
  struct Methods {
    CopyMethod backup = CopyMethod::kDirect;
    CopyMethod restore = CopyMethod::kKernel;
  };

  // The host pool has the layout of `map_pages(caches)`. `on_done` is called on another thread.
  PageMover(const std::vector<DeviceCache>& caches, const HostPool& host, const Methods& methods,
            std::function<void(TransferResult)> on_done);

  // What the host pool must be pinned for.
  const CopyQueue& queue() const { return *ranks_.front().restores; }

  void back_up(const Transfer& backup);
  // Calls it on another thread, once the backups that have been started are done.
  void after_backups(std::function<void()> call) { waiter_.post(std::move(call)); }
  // No later plan may name the backup.
  void forget(TransferId backup) { backup_marks_.erase(backup); }

  // Starts the restores of the plan that is launched next, and has its step wait where it must.
  void prepare(const StepPlan& plan);

 private:
  // One run of the pages of some layers, where it lies on a rank and on the host.
  struct Strip {
    int group = 0;
    PlaneMemory device;
    PlaneMemory host;
  };

  struct Layer {
    std::vector<Strip> strips;
    std::unique_ptr<CopyMark> restored;
  };

  struct Rank {
    bool is_remote = false;
    Arrivals* arrivals = nullptr;
    std::unique_ptr<CopyQueue> backups;
    std::unique_ptr<CopyQueue> restores;
    std::vector<Layer> layers;     // as in DeviceCache
    std::vector<Strip> backed_up;  // all that no earlier rank has, with layers joined
  };

  using Marks = std::vector<std::shared_ptr<CopyMark>>;  // by rank

  void add_rank(const DeviceCache& cache, const std::vector<PageMap::Layer>& places,
                const HostPool& host, const Methods& methods);
  void hold_back(const Marks& backup) const;
  static void join(const Strip& next, std::vector<Strip>& strips);

  int groups_;
  std::function<void(TransferResult)> on_done_;
  std::vector<Rank> ranks_;
  std::map<TransferId, Marks> backup_marks_;
  WorkQueue waiter_{1};
};

}  // namespace sapwood
