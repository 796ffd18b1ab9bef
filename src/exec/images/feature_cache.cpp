#include "exec/images/feature_cache.h"

#include <numeric>

#include "base/check.h"

namespace sapwood {

// Low rows are taken first, because a host commits memory only as it is touched.
FeatureCache::FeatureCache(int rows) : free_rows_(rows) {
  std::iota(free_rows_.rbegin(), free_rows_.rend(), 0);
}

std::span<const int32_t> FeatureCache::find(const Digest& hash) {
  const auto found = by_hash_.find(hash);
  if (found == by_hash_.end()) {
    return {};
  }
  entries_.splice(entries_.begin(), entries_, found->second);
  return found->second->rows;
}

std::span<const int32_t> FeatureCache::insert(const Digest& hash, int tokens) {
  SAPWOOD_CHECK(!by_hash_.contains(hash));
  while (std::ssize(free_rows_) < tokens) {
    SAPWOOD_CHECK(!entries_.empty());
    const Entry& oldest = entries_.back();
    free_rows_.insert(free_rows_.end(), oldest.rows.rbegin(), oldest.rows.rend());
    by_hash_.erase(oldest.hash);
    entries_.pop_back();
  }
  entries_.push_front({hash, {free_rows_.rbegin(), free_rows_.rbegin() + tokens}});
  free_rows_.resize(free_rows_.size() - tokens);
  by_hash_.emplace(hash, entries_.begin());
  return entries_.front().rows;
}

}  // namespace sapwood
