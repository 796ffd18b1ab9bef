#include "engine/tiers/tiered_cache.h"

#include <algorithm>
#include <utility>

#include "backend/ref/host_limits.h"
#include "base/log.h"
#include "engine/tiers/tier_plan.h"
#include "engine/timeline.h"

namespace sapwood {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr std::chrono::milliseconds kDrainTime(5000);
constexpr std::chrono::milliseconds kDrainGlance(100);

std::vector<PoolShape> shape_beside(const TierOptions& options, const ExecutorOptions& ranks,
                                    const Executor& executor, const CacheLayout& layout) {
  const Backend& backend = executor.backend();
  const int64_t spare_bytes = backend.is_host() ? spare_beside_ranks(backend.memory(), ranks)
                                                : ref::host_memory().free_bytes;
  return plan_host_pool(options, layout, executor.limits().pages, spare_bytes);
}

std::shared_ptr<const Fingerprint> with_layout(Fingerprint fingerprint, CacheLayout layout) {
  fingerprint.layout = std::move(layout);
  return std::make_shared<Fingerprint>(std::move(fingerprint));
}

PageMover::Methods choose_methods(TierCopies copies) {
  switch (copies) {
    case TierCopies::kDirect:
      return {CopyMethod::kDirect, CopyMethod::kDirect};
    case TierCopies::kKernel:
      return {CopyMethod::kKernel, CopyMethod::kKernel};
    case TierCopies::kAuto:
      break;
  }
  return {};
}

}  // namespace

TieredCache::TieredCache(const TierOptions& options, const ExecutorOptions& ranks,
                         Executor& executor, Fingerprint fingerprint, std::function<void()> wake)
    : role_(options.peer.role),
      wake_(std::move(wake)),
      news_{.has_new_policies = true},
      options_(options),
      fingerprint_(with_layout(std::move(fingerprint), map_pages(executor.device_caches()).layout)),
      host_(shape_beside(options, ranks, executor, fingerprint_->layout),
            store_shares_host_pool(options.storage.backend)) {
  join_device(executor);
  log_info("host cache: {}, {:.2f} times the device's pages",
           format_bytes(std::ssize(host_.memory().bytes)),
           1.0 * host_.pages()[0] / executor.limits().pages[0]);
  if (!options.storage.backend.empty()) {
    if (const Status opened = open(options.storage, options.write_policy); !opened) {
      throw StartupError("--hicache-storage-backend {}: {}", options.storage.backend,
                         opened.error().message);
    }
  }
  meet_peers(options);
  if (executor.backend().is_host()) {
    pin_host({});  // which costs nothing there
  } else {
    pinner_ = std::jthread([this](const std::stop_token& stop) { pin_host(stop); });
  }
}

TieredCache::~TieredCache() {
  fingerprint_->weights->cancel();
  pinner_ = {};
  mover_.reset();  // which may still pass offers on
  if (sender_) {
    sender_->withdraw(*supplier_);
  }
  detach();
}

void TieredCache::inform(Scheduler& scheduler) {
  std::unique_lock lock(mutex_);
  const News news = std::exchange(news_, {});
  if (news.has_new_policies) {
    scheduler.set_write_policy(options_.write_policy);
    scheduler.set_storage(storage_policy_);
  }
  lock.unlock();
  scheduler.tick(Seconds(Clock::now().time_since_epoch()).count());
  if (!news.usable_pages.empty()) {
    scheduler.grow_host(news.usable_pages);
  }
  for (const auto& [request, failure] : news.failures) {
    if (rooms_.contains(request)) {
      failures_[request] = failure;
      scheduler.abort(request);
    }
  }
  for (const TransferResult& result : news.results) {
    timeline::finished(result);
    scheduler.finish_transfer(result);
    if (mover_) {  // an abandoned call to a store may return while the device's cache is released
      mover_->forget(result.id);
    }
  }
}

void TieredCache::start_transfers(Scheduler& scheduler) {
  std::vector<Transfer> transfers = scheduler.take_transfers();
  // An offer may name the pages of a backup with a later id.
  std::ranges::sort(transfers, {}, [](const Transfer& transfer) {
    return std::pair(transfer.kind != Transfer::Kind::kBackup, transfer.id.value);
  });
  for (Transfer& transfer : transfers) {
    timeline::started(transfer);
    if (transfer.kind == Transfer::Kind::kBackup) {
      mover_->back_up(transfer);
    } else if (transfer.request.valid()) {
      start_handoff(std::move(transfer));
    } else if (std::unique_lock lock(mutex_); storage_) {
      storage_->start(std::move(transfer), fingerprint_);
    } else {
      lock.unlock();
      result_poster()({transfer.id, std::vector<bool>(transfer.pages.size())});
    }
  }
}

void TieredCache::prepare(Scheduler& scheduler, const StepPlan& plan) {
  // A launch may take as long as its step, and the last chunk must not wait for that.
  if (plan.after_backup.valid() || role_ == Handoff::kPrefill) {
    start_transfers(scheduler);
  }
  mover_->prepare(plan);
}

std::optional<TieredCache::Clock::time_point> TieredCache::deadline(const Scheduler& scheduler) {
  const std::optional<double> seconds = scheduler.next_deadline();
  if (!seconds) {
    return std::nullopt;
  }
  return Clock::time_point(std::chrono::ceil<Clock::duration>(Seconds(*seconds)));
}

void TieredCache::drain(Scheduler& scheduler) {
  const Clock::time_point end = Clock::now() + kDrainTime;
  while (scheduler.transfers_in_flight() > 0 && Clock::now() < end) {
    start_transfers(scheduler);
    if (sender_ && Clock::now() > end - kDrainTime / 2) {
      sender_->withdraw(*supplier_);
    }
    std::unique_lock lock(mutex_);
    posted_.wait_for(lock, kDrainGlance, [this] { return !news_.results.empty(); });
    lock.unlock();
    inform(scheduler);
  }
}

void TieredCache::leave_device(Scheduler& scheduler) {
  while (scheduler.transfers_in_flight() > 0) {
    drain(scheduler);
  }
  if (pinner_.joinable()) {
    pinner_.join();
  }
  mover_.reset();
}

void TieredCache::join_device(Executor& executor) {
  mover_.emplace(executor.device_caches(), host_, choose_methods(options().copies),
                 result_poster());
}

void TieredCache::set_fingerprint(Fingerprint fingerprint) {
  const std::scoped_lock lock(mutex_);
  fingerprint_ = with_layout(std::move(fingerprint), fingerprint_->layout);
}

TierOptions TieredCache::options() const {
  const std::scoped_lock lock(mutex_);
  return options_;
}

Status TieredCache::attach(const StorageOptions& storage, WritePolicy write_policy) {
  const std::scoped_lock control(control_mutex_);
  std::unique_lock lock(mutex_);
  const std::shared_ptr<const Fingerprint> fingerprint = fingerprint_;
  lock.unlock();
  if (!fingerprint->wait()) {
    return invalid("the checkpoint has changed since it was loaded, so its pages have no key");
  }
  return open(storage, write_policy);
}

void TieredCache::detach() {
  const std::scoped_lock control(control_mutex_);
  std::shared_ptr<StorageTier> detached;
  post([&](News& news) {
    detached = std::move(storage_);
    options_.storage = {.prefetch = options_.storage.prefetch};
    storage_policy_.reset();
    news.has_new_policies = true;
  });
  if (detached) {
    detached->close();  // outside `mutex_`, which its threads need
    stuck_.push_back(std::move(detached));
    std::erase_if(stuck_, [](const auto& tier) { return !tier->has_lost_call(); });
  }
}

Status TieredCache::clear() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<StorageTier> storage = storage_;
  lock.unlock();
  if (!storage) {
    return invalid("no storage back end is attached");
  }
  Status cleared = storage->clear();
  post([](News& news) { news.has_new_policies = true; });
  return cleared;
}

void TieredCache::pin_host(const std::stop_token& stop) {
  host_.pin(mover_->queue(), stop, [this](const std::vector<int>& usable_pages) {
    post([&](News& news) { news.usable_pages = usable_pages; });
  });
}

void TieredCache::post(const std::function<void(News&)>& edit) {
  std::unique_lock lock(mutex_);
  edit(news_);
  lock.unlock();
  posted_.notify_one();
  wake_();
}

std::function<void(TransferResult)> TieredCache::result_poster() {
  return [this](TransferResult result) {
    post([&](News& news) { news.results.push_back(std::move(result)); });
  };
}

Status TieredCache::open(const StorageOptions& storage, WritePolicy write_policy) {
  const Result<StoragePlan> plan = plan_storage(storage);
  if (!plan) {
    return plan.error();
  }
  std::unique_ptr<StorageTier> opened;
  if (!storage_) {
    const Seconds patience(plan->call_seconds);
    Result<std::shared_ptr<Store>> store =
        StorageTier::open(storage.backend, plan->store_settings, host_, patience);
    if (!store) {
      return store.error();
    }
    opened = std::make_unique<StorageTier>(*std::move(store), host_, patience, result_poster());
  } else if (const StoragePlan attached = *plan_storage(options_.storage);
             storage.backend != options_.storage.backend ||
             plan->store_settings != attached.store_settings ||
             plan->call_seconds != attached.call_seconds) {
    return invalid("another store ({}) is attached; detach it first", options_.storage.backend);
  }
  post([&](News& news) {
    if (opened) {
      storage_ = std::move(opened);
    }
    options_.storage = storage;
    options_.write_policy = write_policy;
    storage_policy_ = plan->policy;
    news.has_new_policies = true;
  });
  return Ok{};
}

}  // namespace sapwood
