#include "exec/mesh/mesh_executor.h"

#include <algorithm>
#include <utility>

#include "exec/adapters/device_adapters.h"
#include "exec/mesh/rank_threads.h"

namespace sapwood {
namespace {

std::unique_ptr<Executor> load_rank(std::unique_ptr<Backend> backend, const Seat& seat,
                                    const RankRecipe& recipe) {
  const ExecutorOptions options = seat.complete(recipe.options, *backend);
  const auto load = recipe.with_cache ? Executor::load : Executor::load_without_cache;
  return load(std::move(backend), recipe.checkpoint, recipe.build, options);
}

class MeshExecutor final : public Executor, private DeviceAdapters {
 public:
  MeshExecutor(std::span<const Seat> seats, const RankRecipe& recipe)
      : ranks_(seats.size()), masks_(seats.size()), threads_(static_cast<int>(seats.size())) {
    auto backends = take_seats(seats, threads_, recipe.make_backend, recipe.options.backend);
    threads_.run([&](int rank) {
      ranks_[rank] = load_rank(std::move(backends[rank]), seats[rank], recipe);
    });
    if (!find_room()) {
      level_caches(*this);
    }
  }

  const Backend& backend() const override { return first().backend(); }
  const CacheLayout& layout() const override { return first().layout(); }
  const StepLimits& limits() const override { return room_.limits; }
  int64_t cache_tokens() const override { return room_.cache_tokens; }
  const std::vector<std::string>& kernels() const override { return first().kernels(); }
  DeviceAdapters* adapters() override { return first().adapters() != nullptr ? this : nullptr; }
  int64_t weight_bytes() const override { return room_.weight_bytes; }

  std::vector<DeviceCache> device_caches() override {
    std::vector<DeviceCache> caches(ranks_.size());
    std::ranges::transform(ranks_, caches.begin(),
                           [](const auto& rank) { return rank->device_caches().front(); });
    return caches;
  }

  uint64_t weight_checksum() override {
    std::vector<uint64_t> sums(ranks_.size());
    threads_.run([&](int rank) { sums[rank] = ranks_[rank]->weight_checksum(); });
    uint64_t sum = 0;
    for (const uint64_t each : sums) {
      sum = scramble(sum) + each;
    }
    return sum;
  }

  void release_cache() override {
    threads_.run([&](int rank) { ranks_[rank]->release_cache(); });
  }

  void restore_cache(const std::vector<int>& pages) override {
    threads_.run([&](int rank) { ranks_[rank]->restore_cache(pages); });
    find_room();
  }

  void attach(RequestId request, const PromptPictures& pictures) override {
    for (const std::unique_ptr<Executor>& rank : ranks_) {
      rank->attach(request, pictures);
    }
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

  std::vector<DraftedToken> masked_trees() override { return first().masked_trees(); }

  StepResult collect() override {
    StepResult result = first().collect();
    for (const std::unique_ptr<Executor>& rank : std::span(ranks_).subspan(1)) {
      const StepResult echo = rank->collect();
      SAPWOOD_CHECK(echo.tokens == result.tokens);
    }
    return result;
  }

 private:
  Executor& first() const { return *ranks_.front(); }

  const AdapterShape& shape() const override { return first().adapters()->shape(); }

  void prepare(const StepPlan& plan, const AdapterOf& adapter_of) override {
    for (const std::unique_ptr<Executor>& rank : ranks_) {
      rank->adapters()->prepare(plan, adapter_of);
    }
  }

  // Returns whether all have the same.
  bool find_room() {
    room_ = CommonRoom::of(first());
    bool is_level = true;
    for (const std::unique_ptr<Executor>& rank : ranks_) {
      is_level &= room_.narrow_to(CommonRoom::of(*rank));
    }
    return is_level;
  }

  std::vector<std::unique_ptr<Executor>> ranks_;
  std::vector<std::span<uint32_t>> masks_;  // by rank, of the last step
  CommonRoom room_;
  RankThreads threads_;
};

}  // namespace

CommonRoom CommonRoom::of(const Executor& executor) {
  return {executor.limits(), executor.cache_tokens(), executor.weight_bytes()};
}

bool CommonRoom::narrow_to(const CommonRoom& other) {
  const bool is_level = limits.pages == other.limits.pages;
  limits.slots = std::min(limits.slots, other.limits.slots);
  for (size_t group = 0; group < limits.pages.size(); ++group) {
    limits.pages[group] = std::min(limits.pages[group], other.limits.pages[group]);
  }
  cache_tokens = std::min(cache_tokens, other.cache_tokens);
  weight_bytes = std::max(weight_bytes, other.weight_bytes);
  return is_level;
}

void level_caches(Executor& ranks) {
  const std::vector<int> pages = ranks.limits().pages;
  ranks.release_cache();
  ranks.restore_cache(pages);
}

std::unique_ptr<Executor> load_ranks(std::span<const Seat> seats, const RankRecipe& recipe) {
  if (seats.size() == 1) {
    return load_rank(seats.front().take(recipe.make_backend, recipe.options.backend), seats.front(),
                     recipe);
  }
  return std::make_unique<MeshExecutor>(seats, recipe);
}

}  // namespace sapwood
