#include "tiers/storage_tier.h"

#include <algorithm>
#include <utility>

namespace sapwood {
namespace {

using enum Transfer::Kind;

constexpr int kBatchPages = 128;
constexpr int64_t kBatchBytes = 64 << 20;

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

}  // namespace

StorageTier::StorageTier(std::unique_ptr<Store> store, const HostPool& host,
                         std::function<void(TransferResult)> on_done)
    : store_(std::move(store)), host_(host), on_done_(std::move(on_done)) {}

void StorageTier::start(Transfer transfer, std::shared_ptr<const Fingerprint> fingerprint) {
  SAPWOOD_CHECK(transfer.kind != kBackup);
  WorkQueue& queue = transfer.kind == kLookup ? lookups_
                     : transfer.kind == kLoad ? loads_
                                              : stores_;
  queue.post([this, transfer = std::move(transfer), fingerprint = std::move(fingerprint)] {
    on_done_({transfer.id, run(transfer, *fingerprint)});
  });
}

std::vector<bool> StorageTier::run(const Transfer& transfer, const Fingerprint& fingerprint) const {
  const CacheLayout& layout = fingerprint.layout;
  const std::optional<Digest> digest = fingerprint.wait();
  std::vector<bool> succeeded;
  bool has_gap = false;  // that no hit can pass
  for (std::span pages = transfer.pages; digest && !pages.empty() && !has_gap && !stopping_;) {
    const std::span batch = pages.first(batch_size(layout, transfer.kind, pages));
    const std::vector<bool> answers = run_batch(transfer.kind, batch, *digest);
    for (size_t index = 0; index < batch.size(); ++index) {
      has_gap |= !answers[index] && transfer.kind != kStore &&
                 layout.groups[batch[index].group].retention.kind == Retention::Kind::kAll;
    }
    succeeded.insert(succeeded.end(), answers.begin(), answers.end());
    pages = pages.subspan(batch.size());
  }
  succeeded.resize(transfer.pages.size());
  return succeeded;
}

std::vector<bool> StorageTier::run_batch(Transfer::Kind kind, std::span<const TransferPage> pages,
                                         const Digest& fingerprint) const {
  std::vector<StoreKey> keys(pages.size());
  std::ranges::transform(pages, keys.begin(), [&](const TransferPage& page) {
    return storage_key(fingerprint, page.group, page.hash);
  });
  if (kind == kLookup) {
    return store_->exists(keys);
  }
  std::vector<StorePage> stored(pages.size());
  for (size_t index = 0; index < pages.size(); ++index) {
    stored[index] = {keys[index], host_.ranges(pages[index].group, pages[index].host)};
  }
  return kind == kLoad ? store_->get(stored) : store_->set(stored);
}

}  // namespace sapwood
