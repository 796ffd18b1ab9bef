// Runs lookups, loads and stores in the background, between the host pool and one store. Each kind
// has its own threads, so a request never waits behind a backlog of writes.
//
// A call that outlasts the tier's patience is given up, and its transfer is answered as abandoned.
// Until it returns, the store is asked nothing more.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "step/transfer.h"
#include "tiers/errands.h"
#include "tiers/fingerprint.h"
#include "tiers/host_pool.h"
#include "tiers/store/store.h"
#include "tiers/work_queue.h"

namespace sapwood {

class StorageTier {
 public:
  using Seconds = Errands::Seconds;

  // As open_store. What it gives keeps the pool's memory mapped.
  static Result<std::shared_ptr<Store>> open(const std::string& backend, const Json& settings,
                                             const HostPool& host, Seconds patience);

  // `on_done` is called on other threads.
  StorageTier(std::shared_ptr<Store> store, const HostPool& host, Seconds patience,
              std::function<void(TransferResult)> on_done);
  ~StorageTier() { close(); }

  // The fingerprint is that of the weights which computed the pages, or which will read them.
  void start(Transfer transfer, std::shared_ptr<const Fingerprint> fingerprint);
  Status clear();

  // Fails what is left and lets go of the store, within a few seconds. No `start` may follow.
  void close();
  // If so, the last answer of its transfer comes only while this lives.
  bool has_lost_call() const { return errands_.has_lost(); }

 private:
  struct Queues {
    WorkQueue lookups{1};
    WorkQueue loads{2};
    WorkQueue stores{1};
  };

  void run(const Transfer& transfer, const Fingerprint& fingerprint);
  std::optional<std::vector<bool>> run_batch(Transfer::Kind kind,
                                             std::span<const TransferPage> pages,
                                             const Digest& fingerprint,
                                             const Errands::Report& report);

  std::shared_ptr<Store> store_;
  const std::weak_ptr<Store> store_to_clear_;  // since `close` may come at the same time
  const HostPool& host_;
  const Seconds patience_;
  std::function<void(TransferResult)> on_done_;
  std::atomic<bool> stopping_ = false;
  Errands errands_;
  std::unique_ptr<Queues> queues_ = std::make_unique<Queues>();
};

}  // namespace sapwood
