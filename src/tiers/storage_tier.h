// Runs lookups, loads and stores in the background, between the host pool and one store. Each kind
// has its own threads, so a request never waits behind a backlog of writes.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "step/transfer.h"
#include "tiers/fingerprint.h"
#include "tiers/host_pool.h"
#include "tiers/store/store.h"
#include "tiers/work_queue.h"

namespace sapwood {

class StorageTier {
 public:
  // `on_done` is called on other threads.
  StorageTier(std::unique_ptr<Store> store, const HostPool& host,
              std::function<void(TransferResult)> on_done);
  // Fails what is left, once the store has answered its current calls.
  ~StorageTier() { stopping_ = true; }

  // The fingerprint is that of the weights which computed the pages, or which will read them.
  void start(Transfer transfer, std::shared_ptr<const Fingerprint> fingerprint);
  Status clear() { return store_->clear(); }

 private:
  std::vector<bool> run(const Transfer& transfer, const Fingerprint& fingerprint) const;
  std::vector<bool> run_batch(Transfer::Kind kind, std::span<const TransferPage> pages,
                              const Digest& fingerprint) const;

  std::unique_ptr<Store> store_;
  const HostPool& host_;
  std::function<void(TransferResult)> on_done_;
  std::atomic<bool> stopping_ = false;
  WorkQueue lookups_{1};
  WorkQueue loads_{2};
  WorkQueue stores_{1};
};

}  // namespace sapwood
