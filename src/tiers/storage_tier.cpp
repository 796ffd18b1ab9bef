#include "tiers/storage_tier.h"

#include <algorithm>
#include <utility>

#include "base/log.h"

namespace sapwood {
namespace {

using enum Transfer::Kind;

constexpr int kBatchPages = 128;
constexpr int64_t kBatchBytes = 64 << 20;
// For the calls that are under way when the tier closes, and then for closing the store.
constexpr std::chrono::seconds kGrace(2);

// How many pages from the first on make one call to the store.
size_t batch_size(const CacheLayout& layout, Transfer::Kind kind,
                  std::span<const TransferPage> pages) {
  size_t count = 0;
  for (int64_t bytes = 0; count < pages.size() && count < kBatchPages && bytes < kBatchBytes;
       ++count) {
    bytes += kind == kLookup ? 0 : layout.groups[pages[count].group].page_bytes();
  }
  return count;
}

Error no_answer(StorageTier::Seconds patience) {
  return {.message = format("the store has not answered within {} s", patience.count()),
          .kind = ErrorKind::kUnavailable};
}

}  // namespace

Result<std::shared_ptr<Store>> StorageTier::open(const std::string& backend, const Json& settings,
                                                 const HostPool& host, Seconds patience) {
  const SharedMemory shared = host.memory().descriptor >= 0 ? host.memory() : SharedMemory{};
  const auto call = [=, mapping = host.mapping()]() -> Result<std::shared_ptr<Store>> {
    Result<std::unique_ptr<Store>> store = open_store(backend, settings, shared);
    if (!store) {
      return store.error();
    }
    return std::shared_ptr<Store>(store->release(), [mapping](Store* ended) { delete ended; });
  };
  return Errands().run(patience, call).value_or(no_answer(patience));
}

StorageTier::StorageTier(std::shared_ptr<Store> store, const HostPool& host, Seconds patience,
                         std::function<void(TransferResult)> on_done)
    : store_(std::move(store)),
      store_to_clear_(store_),
      host_(host),
      patience_(patience),
      on_done_(std::move(on_done)) {}

void StorageTier::start(Transfer transfer, std::shared_ptr<const Fingerprint> fingerprint) {
  SAPWOOD_CHECK(transfer.kind != kBackup);
  WorkQueue& queue = transfer.kind == kLookup ? queues_->lookups
                     : transfer.kind == kLoad ? queues_->loads
                                              : queues_->stores;
  queue.post([this, transfer = std::move(transfer), fingerprint = std::move(fingerprint)] {
    run(transfer, *fingerprint);
  });
}

Status StorageTier::clear() {
  const auto call = [held = store_to_clear_] {
    const std::shared_ptr<Store> store = held.lock();
    return store ? store->clear() : invalid("the store has been detached");
  };
  return errands_.run(patience_, call).value_or(no_answer(patience_));
}

void StorageTier::close() {
  if (stopping_.exchange(true)) {
    return;
  }
  errands_.hurry(kGrace);
  queues_.reset();
  Errands().run(kGrace, [store = std::move(store_)]() mutable {
    store.reset();
    return Ok{};
  });
}

void StorageTier::run(const Transfer& transfer, const Fingerprint& fingerprint) {
  const auto report = [this, id = transfer.id, pages = transfer.pages.size()](Errands::Fate fate) {
    const bool is_lost = fate == Errands::Fate::kLost;
    log_warning("{}", is_lost ? "gave up a call to the store, which is not used until that returns"
                              : "a call to the store that was given up has returned");
    on_done_({id, std::vector<bool>(pages), is_lost});
  };
  const CacheLayout& layout = fingerprint.layout;
  const std::optional<Digest> digest = fingerprint.wait();
  std::vector<bool> succeeded;
  bool has_gap = false;  // that no hit can pass
  for (std::span pages = transfer.pages;
       digest && !pages.empty() && !has_gap && !stopping_ && !errands_.has_lost();) {
    const std::span batch = pages.first(batch_size(layout, transfer.kind, pages));
    const std::optional<std::vector<bool>> answers =
        run_batch(transfer.kind, batch, *digest, report);
    if (!answers) {
      return;
    }
    for (size_t index = 0; index < batch.size(); ++index) {
      has_gap |= !(*answers)[index] && transfer.kind != kStore &&
                 layout.groups[batch[index].group].retention.kind == Retention::Kind::kAll;
    }
    succeeded.insert(succeeded.end(), answers->begin(), answers->end());
    pages = pages.subspan(batch.size());
  }
  succeeded.resize(transfer.pages.size());
  on_done_({transfer.id, std::move(succeeded)});
}

std::optional<std::vector<bool>> StorageTier::run_batch(Transfer::Kind kind,
                                                        std::span<const TransferPage> pages,
                                                        const Digest& fingerprint,
                                                        const Errands::Report& report) {
  std::vector<StoreKey> keys(pages.size());
  std::ranges::transform(pages, keys.begin(), [&](const TransferPage& page) {
    return storage_key(fingerprint, page.group, page.hash);
  });
  std::vector<StorePage> stored(kind == kLookup ? 0 : pages.size());
  for (size_t index = 0; index < stored.size(); ++index) {
    stored[index] = {keys[index], host_.ranges(pages[index].group, pages[index].host)};
  }
  auto call = [kind, store = store_, keys = std::move(keys), stored = std::move(stored)] {
    return kind == kLookup ? store->exists(keys)
           : kind == kLoad ? store->get(stored)
                           : store->set(stored);
  };
  return errands_.run(patience_, std::move(call), report);
}

}  // namespace sapwood
