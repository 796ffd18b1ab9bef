#include "exec/mesh/mesh_executor.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "exec/mesh/rank_threads.h"
#include "exec/mesh/thread_comm.h"

namespace sapwood {
namespace {

class MeshExecutor final : public Executor {
 public:
  MeshExecutor(const BackendFactory& make_backend, const Checkpoint& checkpoint,
               const ModelFactory& build, const ExecutorOptions& options)
      : comms_(make_thread_comms(options.mesh.tensor_ranks)),
        ranks_(comms_.size()),
        masks_(comms_.size()),
        threads_(options.mesh.tensor_ranks) {
    // Each back end notes how much memory is free, which must be before any takes some.
    std::vector<std::unique_ptr<Backend>> backends(ranks_.size());
    threads_.run([&](int rank) { backends[rank] = make_backend(options.backend); });
    SAPWOOD_CHECK(backends.front()->is_host() && !options.speculation);
    threads_.run([&](int rank) {
      ExecutorOptions own = options;
      own.mesh.rank = rank;
      own.comm = comms_[rank].get();
      ranks_[rank] = Executor::load(std::move(backends[rank]), checkpoint, build, own);
    });
    find_common_limits(options);
  }

  const Backend& backend() const override { return ranks_.front()->backend(); }
  const CacheLayout& layout() const override { return ranks_.front()->layout(); }
  const StepLimits& limits() const override { return limits_; }
  int64_t cache_tokens() const override { return cache_tokens_; }
  const std::vector<std::string>& kernels() const override { return ranks_.front()->kernels(); }

  std::vector<DeviceCache> device_caches() override {
    std::vector<DeviceCache> caches(ranks_.size());
    std::ranges::transform(ranks_, caches.begin(),
                           [](const auto& rank) { return rank->device_caches().front(); });
    return caches;
  }

  std::span<uint32_t> launch(const StepPlan& plan) override {
    threads_.run([&](int rank) noexcept { masks_[rank] = ranks_[rank]->launch(plan); });
    return masks_.front();
  }

  void resume() override {
    for (const std::span<uint32_t> masks : std::span(masks_).subspan(1)) {
      std::ranges::copy(masks_.front(), masks.begin());
    }
    threads_.run([&](int rank) noexcept { ranks_[rank]->resume(); });
  }

  StepResult collect() override {
    StepResult result = ranks_.front()->collect();
    for (const std::unique_ptr<Executor>& rank : std::span(ranks_).subspan(1)) {
      const StepResult echo = rank->collect();
      SAPWOOD_CHECK(echo.tokens == result.tokens);
    }
    return result;
  }

 private:
  // Ranks with uneven parts of the weights may have room for different numbers of pages.
  void find_common_limits(const ExecutorOptions& options) {
    limits_ = ranks_.front()->limits();
    cache_tokens_ = ranks_.front()->cache_tokens();
    for (const std::unique_ptr<Executor>& rank : ranks_) {
      const StepLimits& own = rank->limits();
      if (own.slots != limits_.slots && options.graphs_on_host) {
        throw StartupError(
            "ranks would pad their steps differently; lower --max-running-requests to {}",
            std::min(own.slots, limits_.slots));
      }
      limits_.slots = std::min(limits_.slots, own.slots);
      for (size_t group = 0; group < own.pages.size(); ++group) {
        limits_.pages[group] = std::min(limits_.pages[group], own.pages[group]);
      }
      cache_tokens_ = std::min(cache_tokens_, rank->cache_tokens());
    }
  }

  std::vector<std::unique_ptr<Comm>> comms_;
  std::vector<std::unique_ptr<Executor>> ranks_;
  std::vector<std::span<uint32_t>> masks_;  // by rank, of the last step
  StepLimits limits_;
  int64_t cache_tokens_ = 0;
  RankThreads threads_;
};

}  // namespace

std::unique_ptr<Executor> load_ranks(const BackendFactory& make_backend,
                                     const Checkpoint& checkpoint, const ModelFactory& build,
                                     const ExecutorOptions& options) {
  if (!options.mesh.is_divided()) {
    return Executor::load(make_backend(options.backend), checkpoint, build, options);
  }
  return std::make_unique<MeshExecutor>(make_backend, checkpoint, build, options);
}

}  // namespace sapwood
