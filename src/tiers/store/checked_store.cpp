// The Store over any back end: seals pages as they are written, and checks them as they are read.
#include <algorithm>
#include <iterator>

#include "tiers/store/medium.h"
#include "tiers/store/page_format.h"
#include "tiers/store/runs.h"

namespace sapwood::store {
namespace {

// The page as it is stored, with `seal` as its last range.
StorePage with_seal(const StorePage& page, Seal& seal) {
  StorePage stored{.key = page.key};
  stored.ranges.reserve(page.ranges.size() + 1);
  std::ranges::copy_if(page.ranges, std::back_inserter(stored.ranges),
                       [](std::span<std::byte> range) { return !range.empty(); });
  stored.ranges.emplace_back(std::as_writable_bytes(std::span(&seal, 1)));
  return stored;
}

// Spreads checksums over a few threads, since one alone is slower than a fast disk.
void for_each_page(std::span<const StorePage> pages, const std::function<void(size_t)>& work) {
  constexpr int kThreads = 4;
  constexpr int64_t kRunBytes = 2 << 20;
  for_each_run(pages.size(), run_length(pages, kRunBytes, kRunBytes), kThreads,
               [&work](size_t first, size_t count) {
                 for (size_t index = first; index < first + count; ++index) {
                   work(index);
                 }
               });
}

std::vector<bool> where_done(std::span<const Outcome> outcomes) {
  std::vector<bool> done;
  done.reserve(outcomes.size());
  for (const Outcome outcome : outcomes) {
    done.push_back(outcome == Outcome::kDone);
  }
  return done;
}

class CheckedStore final : public Store {
 public:
  explicit CheckedStore(std::unique_ptr<Medium> medium) : medium_(std::move(medium)) {}

  std::vector<bool> exists(std::span<const StoreKey> keys) override {
    std::vector<Outcome> outcomes(keys.size());
    if (!keys.empty()) {
      medium_->find(keys, outcomes);
    }
    return where_done(outcomes);
  }

  std::vector<bool> get(std::span<const StorePage> pages) override {
    if (pages.empty()) {
      return {};
    }
    std::vector<Seal> seals(pages.size());
    std::vector<StorePage> stored(pages.size());
    std::ranges::transform(pages, seals, stored.begin(), with_seal);
    std::vector<Outcome> outcomes(pages.size());
    medium_->read(stored, outcomes);
    for_each_page(pages, [&](size_t index) {
      if (outcomes[index] == Outcome::kDone && seals[index] != seal_of(pages[index])) {
        outcomes[index] = Outcome::kDamaged;
      }
    });
    remove_damaged(pages, outcomes);
    return where_done(outcomes);
  }

  std::vector<bool> set(std::span<const StorePage> pages) override {
    std::vector<StoreKey> keys(pages.size());
    std::ranges::transform(pages, keys.begin(), &StorePage::key);
    std::vector<bool> held = exists(keys);

    std::vector<Seal> seals(pages.size());
    std::vector<StorePage> stored;
    std::vector<size_t> places;  // of `stored` in `pages`
    for (size_t index = 0; index < pages.size(); ++index) {
      if (!held[index]) {
        stored.push_back(with_seal(pages[index], seals[index]));
        places.push_back(index);
      }
    }
    if (stored.empty()) {
      return held;
    }
    for_each_page(stored,
                  [&](size_t index) { seals[places[index]] = seal_of(pages[places[index]]); });
    std::vector<Outcome> outcomes(stored.size());
    medium_->write(stored, outcomes);
    for (size_t index = 0; index < stored.size(); ++index) {
      held[places[index]] = outcomes[index] == Outcome::kDone;
    }
    return held;
  }

  Status clear() override { return medium_->clear(); }

 private:
  void remove_damaged(std::span<const StorePage> pages, std::span<const Outcome> outcomes) {
    std::vector<StoreKey> damaged;
    for (size_t index = 0; index < pages.size(); ++index) {
      if (outcomes[index] == Outcome::kDamaged) {
        damaged.push_back(pages[index].key);
      }
    }
    if (!damaged.empty()) {
      trouble_.report(sapwood::format("removing {} damaged pages, among them {}", damaged.size(),
                                      name_of(damaged.front())));
      medium_->erase(damaged);
    }
  }

  std::unique_ptr<Medium> medium_;
  TroubleLog trouble_;
};

}  // namespace

std::unique_ptr<Store> make_checked_store(std::unique_ptr<Medium> medium) {
  return std::make_unique<CheckedStore>(std::move(medium));
}

}  // namespace sapwood::store
