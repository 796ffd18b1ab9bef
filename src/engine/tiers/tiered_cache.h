// The host and storage tiers of an engine, and its peers: it starts the transfers that the
// scheduler asks for, and brings their results back. Like the loop, it decides nothing.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "engine/requests/generation.h"
#include "engine/setup/tier_options.h"
#include "exec/executor.h"
#include "sched/scheduler.h"
#include "tiers/fingerprint.h"
#include "tiers/host_pool.h"
#include "tiers/page_mover.h"
#include "tiers/peer/receiver.h"
#include "tiers/peer/sender.h"
#include "tiers/storage_tier.h"

namespace sapwood {

class TieredCache {
 public:
  using Clock = std::chrono::steady_clock;

  // Throws a StartupError. `wake` is called, on any thread, when there is news for `inform`.
  // It completes each fingerprint that it gets with the layout.
  TieredCache(const TierOptions& options, const ExecutorOptions& ranks, Executor& executor,
              Fingerprint fingerprint, std::function<void()> wake);
  ~TieredCache();

  std::vector<int> host_pages() const { return host_.pages(); }

  Handoff role() const { return role_; }
  // Requests whose pages wait for the peer, or are on their way.
  int open_rooms() const;

  // For the engine's thread.

  // These come before the request's submission, and at its end, where a failure is added.
  void enter_room(Scheduler& scheduler, RequestId request, const Room& room);
  void leave_room(RequestId request, Finish& finish);

  // Tells the scheduler the time, and all that has happened in the background.
  void inform(Scheduler& scheduler);
  void start_transfers(Scheduler& scheduler);
  // Precedes the plan's launch.
  void prepare(Scheduler& scheduler, const StepPlan& plan);
  // When `inform` is due even without news.
  static std::optional<Clock::time_point> deadline(const Scheduler& scheduler);
  // Gives the pages that are on their way to storage a few seconds to get there.
  void drain(Scheduler& scheduler);
  // Waits for every transfer, and lets go of the executor's cache. The scheduler's must have been
  // flushed, and it may plan no step until `join_device`.
  void leave_device(Scheduler& scheduler);
  void join_device(Executor& executor);
  // For other weights. The scheduler's cache must have been flushed.
  void set_fingerprint(Fingerprint fingerprint);

  // For other threads. They may block for as long as the store does, within its `call_timeout`.

  TierOptions options() const;
  // If the same store is attached already, only the policies change.
  Status attach(const StorageOptions& storage, WritePolicy write_policy);
  void detach();
  Status clear();

 private:
  struct News {
    std::vector<TransferResult> results;
    std::vector<int> usable_pages;  // if the host pool has grown
    std::map<RequestId, std::string> failures;
    bool has_new_policies = false;
  };

  void meet_peers(const TierOptions& options);
  void start_handoff(Transfer transfer);
  void pin_host(const std::stop_token& stop);
  void post(const std::function<void(News&)>& edit);
  std::function<void(TransferResult)> result_poster();
  Status open(const StorageOptions& storage, WritePolicy write_policy);

  const Handoff role_;
  std::function<void()> wake_;
  std::mutex control_mutex_;  // held throughout an attach or a detach

  mutable std::mutex mutex_;  // for the rest of this paragraph
  std::condition_variable posted_;
  News news_;
  TierOptions options_;
  std::optional<StoragePolicy> storage_policy_;
  std::shared_ptr<const Fingerprint> fingerprint_;
  std::shared_ptr<StorageTier> storage_;

  HostPool host_;
  std::optional<PageMover> mover_;  // while there is a cache on the device
  std::jthread pinner_;
  std::vector<std::shared_ptr<StorageTier>> stuck_;  // detached, and still holding pages

  std::map<RequestId, Room> rooms_;
  std::map<RequestId, std::string> failures_;  // of requests that still have a room
  std::optional<peer::Supplier> supplier_;
  std::shared_ptr<peer::Sender> sender_;
  bool has_made_sender_ = false;
  std::optional<peer::Receiver> receiver_;
};

}  // namespace sapwood
