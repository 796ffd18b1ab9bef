// What a back end implements: it keeps bytes under keys. It need not be trustworthy, because the
// Store above it seals each page on the way in and checks it on the way out.
#pragma once

#include <atomic>
#include <chrono>

#include "tiers/store/settings.h"
#include "tiers/store/store.h"

namespace sapwood::store {

using Clock = std::chrono::steady_clock;

enum class Outcome : uint8_t {
  kMissed,  // absent, or the back end failed
  kDone,
  kDamaged,  // what lies under the key is not the page: for one thing, its size may be another
};

// Follows the rules of Store for threads, failure and ranges. `outcomes` has one entry for each key
// or page, and starts as kMissed. No batch and no range is empty.
class Medium {
 public:
  virtual ~Medium() = default;

  virtual void find(std::span<const StoreKey> keys, std::span<Outcome> outcomes) = 0;
  virtual void read(std::span<const StorePage> pages, std::span<Outcome> outcomes) = 0;
  virtual void write(std::span<const StorePage> pages, std::span<Outcome> outcomes) = 0;
  virtual void erase(std::span<const StoreKey> keys) = 0;
  virtual Status clear() = 0;
};

// Each reads its settings, finishes them before it touches anything, and throws a StartupError if
// it cannot open.
std::unique_ptr<Medium> open_file(Settings& settings, const SharedMemory& host_pool);
std::unique_ptr<Medium> open_hf3fs(Settings& settings, const SharedMemory& host_pool);
std::unique_ptr<Medium> open_redis(Settings& settings, const SharedMemory& host_pool);
std::unique_ptr<Medium> open_mooncake(Settings& settings, const SharedMemory& host_pool);
std::unique_ptr<Medium> open_nixl(Settings& settings, const SharedMemory& host_pool);
std::unique_ptr<Medium> open_dynamic(Settings& settings, const SharedMemory& host_pool);

// The two halves of open_store.
Result<std::unique_ptr<Medium>> open_medium(std::string_view backend, const Json& settings,
                                            const SharedMemory& host_pool);
std::unique_ptr<Store> make_checked_store(std::unique_ptr<Medium> medium);

// Warns of a store's failures, but seldom: one that is down fails on every request.
class TroubleLog {
 public:
  void report(std::string_view message);

 private:
  std::atomic<Clock::time_point> quiet_until_{};
};

// Makes calls fail at once for a while after one has failed, so that they do not each wait out a
// timeout. The pause doubles for as long as the failures go on.
class Backoff {
 public:
  bool paused() const { return Clock::now() < resume_.load(); }
  void failed();
  void succeeded() { failures_ = 0; }

 private:
  std::atomic<Clock::time_point> resume_{};
  std::atomic<int> failures_ = 0;
};

}  // namespace sapwood::store
