#include "sched/paged_cache.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "base/arithmetic.h"
#include "base/check.h"
#include "sched/retention.h"

namespace sapwood {
namespace {

constexpr int64_t kUnlimited = std::numeric_limits<int>::max();

}  // namespace

PagedCache::PagedCache(const CacheLayout& layout, std::span<const int> pool_pages,
                       bool keeps_prefixes)
    : page_tokens_(layout.page_tokens),
      keeps_prefixes_(keeps_prefixes && !layout.groups.empty()),
      tree_(static_cast<int>(layout.groups.size()), layout.page_tokens,
            std::accumulate(pool_pages.begin(), pool_pages.end(), 1)) {
  SAPWOOD_CHECK(page_tokens_ > 0 && pool_pages.size() == layout.groups.size());
  for (const CacheGroup& group : layout.groups) {
    const Retention& retention = group.retention;
    SAPWOOD_CHECK(retention.kind == Retention::Kind::kAll || retention.tokens > 0);
    groups_.push_back({retention, PagePool(pool_pages[groups_.size()])});
    // A hit needs every group's state at the same position, so all follow the shortest interval.
    if (keeps_prefixes_ && keeps_snapshots(retention)) {
      const int interval = round_up(retention.tokens, page_tokens_);
      snapshot_interval_ = snapshot_interval_ ? std::min(snapshot_interval_, interval) : interval;
    }
  }
}

int PagedCache::max_sequence_tokens() const {
  int64_t tokens = kUnlimited;
  for (const auto& [retention, pool] : groups_) {
    if (pool.size() < most_needed_pages(retention, 1, page_tokens_)) {
      tokens = std::min(tokens, int64_t{pool.size()} * page_tokens_);
    }
  }
  return static_cast<int>(tokens);
}

PagedCache::Usage PagedCache::usage() const {
  Usage most;
  for (const auto& [retention, pool] : groups_) {
    const int64_t tokens = keeps_snapshots(retention) ? 0 : page_tokens_;
    most.held_tokens = std::max(most.held_tokens, (pool.size() - pool.available_pages()) * tokens);
    most.idle_tokens = std::max(most.idle_tokens, pool.idle_pages() * tokens);
  }
  return most;
}

void PagedCache::match(Sequence& sequence) const {
  tree_.match(sequence.request.cache_salt, sequence.reusable_tokens(), sequence.path);
}

int PagedCache::find_hit(const PrefixPath& path) const {
  int hit_pages = 0;
  std::vector<int> unbroken_from(groups_.size());
  for (int pages = 1; pages <= path.pages(); ++pages) {
    bool resumable = true;
    for (int group = 0; group < group_count(); ++group) {
      if (!tree_.residency(path.node_of_page(pages - 1), group).device.valid()) {
        unbroken_from[group] = pages;
      }
      resumable &= unbroken_from[group] <=
                   first_needed_page(groups_[group].retention, pages * page_tokens_, page_tokens_);
    }
    hit_pages = resumable ? pages : hit_pages;
  }
  return hit_pages;
}

int PagedCache::spare_pages(int group, const PrefixPath& path, int hit_pages) const {
  const auto& [retention, pool] = groups_[group];
  int spare = pool.available_pages() - (keeps_snapshots(retention) ? 1 : 0);
  for (int index = first_needed_page(retention, hit_pages * page_tokens_, page_tokens_);
       index < hit_pages; ++index) {
    spare -= pool.holders(tree_.residency(path.node_of_page(index), group).device) == 0 ? 1 : 0;
  }
  return spare;
}

void PagedCache::open(Lease& lease, const Sequence& sequence, int hit_pages, StepPlan& plan) {
  const PrefixPath& path = sequence.path;
  lease = {.tables = std::vector<Lease::Table>(groups_.size()),
           .hit_pages = hit_pages,
           .published_pages = hit_pages,
           .covered_pages = hit_pages,
           .branch_position = path.pages() * page_tokens_,
           .prompt_end_position = (sequence.prompt_tokens - 1) / page_tokens_ * page_tokens_};
  if (hit_pages > 0) {
    lease.tip = path.node_of_page(hit_pages - 1);
    tree_.pin(lease.tip);
  } else if (keeps_prefixes_) {
    lease.tip = tree_.pin_root(sequence.request.cache_salt);
  }
  for (int group = 0; group < group_count(); ++group) {
    const Retention& retention = groups_[group].retention;
    Lease::Table& table = lease.tables[group];
    if (!keeps_snapshots(retention)) {
      table.first_held = first_needed_page(retention, hit_pages * page_tokens_, page_tokens_);
      table.pages.resize(hit_pages);
      for (int index = table.first_held; index < hit_pages; ++index) {
        table.pages[index] = hold_resident(path.node_of_page(index), group);
      }
    } else if (hit_pages > 0) {
      const PageId source = hold_resident(lease.tip, group);
      fenced_.push_back({plan.id, group, source});
      table.pages = {allocate(group)};
      plan.copies_before.push_back({group, source, table.pages[0]});
    } else {
      table.pages = {allocate(group)};
    }
  }
}

int PagedCache::reach(const Lease& lease) const {
  int64_t position = kUnlimited;
  for (const auto& [retention, pool] : groups_) {
    if (!keeps_snapshots(retention)) {
      const int64_t pages = int64_t{lease.covered_pages} + pool.available_pages();
      position = std::min(position, pages * page_tokens_);
    }
  }
  return static_cast<int>(position);
}

void PagedCache::cover(Lease& lease, int end, SlotId slot, StepPlan& plan) {
  lease.covered_pages = std::max(lease.covered_pages, ceil_div(end, page_tokens_));
  for (int group = 0; group < group_count(); ++group) {
    Lease::Table& table = lease.tables[group];
    if (!keeps_snapshots(groups_[group].retention)) {
      while (std::ssize(table.pages) < lease.covered_pages) {
        table.pages.push_back(allocate(group));
      }
    }
    const int size = static_cast<int>(table.pages.size());
    for (int index = std::max(table.first_unbound, table.first_held); index < size; ++index) {
      plan.bindings.push_back({group, slot, index, table.pages[index]});
    }
    table.first_unbound = size;
  }
}

int PagedCache::next_snapshot_position(const Lease& lease, int start) const {
  if (snapshot_interval_ == 0) {
    return kUnlimited;
  }
  int next = round_up(start + 1, snapshot_interval_);
  for (const int position : {lease.branch_position, lease.prompt_end_position}) {
    next = position > start ? std::min(next, position) : next;
  }
  return next;
}

void PagedCache::take_snapshot(Lease& lease, int position, StepPlan& plan) {
  for (const auto& [retention, pool] : groups_) {
    if (keeps_snapshots(retention) && pool.available_pages() == 0) {
      return;
    }
  }
  for (int group = 0; group < group_count(); ++group) {
    if (keeps_snapshots(groups_[group].retention)) {
      const PageId target = allocate(group);
      lease.snapshots.push_back({position, group, target});
      plan.copies_after.push_back({group, lease.tables[group].pages[0], target});
    }
  }
}

void PagedCache::confirm(Lease& lease, std::span<const TokenId> tokens, StepId fence) {
  const int length = static_cast<int>(tokens.size());
  while (keeps_prefixes_ && (lease.published_pages + 1) * page_tokens_ <= length) {
    publish_page(lease, tokens.subspan(lease.published_pages * page_tokens_, page_tokens_), fence);
  }
  publish_snapshots(lease, length);
  // Rows in flight start at `length` or later, so they read nothing that is released here.
  for (int group = 0; group < group_count(); ++group) {
    auto& [retention, pool] = groups_[group];
    if (retention.kind == Retention::Kind::kWindow) {
      Lease::Table& table = lease.tables[group];
      while (table.first_held < first_needed_page(retention, length, page_tokens_)) {
        pool.release(table.pages[table.first_held++]);
      }
    }
  }
}

void PagedCache::close(Lease& lease) {
  for (const Lease::Snapshot& snapshot : lease.snapshots) {
    groups_[snapshot.group].pool.release(snapshot.page);
  }
  for (int group = 0; group < group_count(); ++group) {
    const Lease::Table& table = lease.tables[group];
    // The deepest page goes first, and so will be evicted first.
    for (auto index = std::ssize(table.pages) - 1; index >= table.first_held; --index) {
      groups_[group].pool.release(table.pages[index]);
    }
  }
  if (lease.tip.valid()) {
    tree_.unpin(lease.tip);
  }
  lease = {};
}

void PagedCache::pass_fence(StepId completed) {
  while (!fenced_.empty() && fenced_.front().fence <= completed) {
    groups_[fenced_.front().group].pool.release(fenced_.front().page);
    fenced_.pop_front();
  }
}

void PagedCache::flush(std::span<Lease> leases) {
  for (auto& [retention, pool] : groups_) {
    for (PageId page(pool.size() - 1); page.valid(); --page.value) {
      if (pool.node(page).valid()) {
        pool.detach(page);
      }
    }
  }
  for (Lease& lease : leases) {
    lease.tip = NodeId();
  }
  tree_.clear();
}

PageId PagedCache::allocate(int group) {
  PagePool& pool = groups_[group].pool;
  if (pool.free_pages() == 0) {
    evict(group);
  }
  return pool.take();
}

void PagedCache::evict(int group) {
  const auto& [retention, pool] = groups_[group];
  SAPWOOD_CHECK(pool.idle_pages() > 0);
  const NodeId node = pool.node(pool.longest_idle());
  // No hit can pass a gap in a group that keeps all positions, so the node's other pages go too.
  const bool whole_node = retention.kind == Retention::Kind::kAll;
  for (int other = 0; other < group_count(); ++other) {
    PageId& page = tree_.residency(node, other).device;
    if (page.valid() && (other == group || whole_node)) {
      groups_[other].pool.detach(page);
      page = PageId();
    }
  }
  tree_.prune(node);
}

PageId PagedCache::hold_resident(NodeId node, int group) {
  const PageId page = tree_.residency(node, group).device;
  groups_[group].pool.hold(page);
  return page;
}

// Makes a page the node's, unless the node has one.
bool PagedCache::offer(NodeId node, int group, PageId page) {
  PageId& resident = tree_.residency(node, group).device;
  if (resident.valid()) {
    return false;
  }
  resident = page;
  groups_[group].pool.attach(page, node);
  return true;
}

void PagedCache::publish_page(Lease& lease, std::span<const TokenId> page, StepId fence) {
  const int index = lease.published_pages++;
  lease.tip = tree_.descend(lease.tip, page);
  for (int group = 0; group < group_count(); ++group) {
    Lease::Table& table = lease.tables[group];
    if (keeps_snapshots(groups_[group].retention) || offer(lease.tip, group, table.pages[index])) {
      continue;
    }
    // Another sequence got there first. This one moves to that page, and gives up its duplicate.
    fenced_.push_back({fence, group, table.pages[index]});
    table.pages[index] = hold_resident(lease.tip, group);
    table.first_unbound = std::min(table.first_unbound, index);
  }
}

void PagedCache::publish_snapshots(Lease& lease, int position) {
  while (!lease.snapshots.empty() && lease.snapshots.front().position == position) {
    const Lease::Snapshot snapshot = lease.snapshots.front();
    lease.snapshots.erase(lease.snapshots.begin());
    offer(lease.tip, snapshot.group, snapshot.page);
    groups_[snapshot.group].pool.release(snapshot.page);
  }
}

// Also checks that a page which a sequence may yet write is its own.
std::vector<int> PagedCache::count_holders(int group, std::span<const Lease> leases) const {
  const auto& [retention, pool] = groups_[group];
  std::vector<int> holders(pool.size());
  for (const Fenced& fenced : fenced_) {
    if (fenced.group == group) {
      ++holders[fenced.page.value];
    }
  }
  for (const Lease& lease : leases) {
    for (const Lease::Snapshot& snapshot : lease.snapshots) {
      if (snapshot.group == group) {
        ++holders[snapshot.page.value];
      }
    }
    if (lease.tables.empty()) {
      continue;
    }
    const Lease::Table& table = lease.tables[group];
    for (int index = table.first_held; index < std::ssize(table.pages); ++index) {
      const PageId page = table.pages[index];
      const bool writable = keeps_snapshots(retention) || index >= lease.published_pages;
      SAPWOOD_CHECK(!writable || (pool.holders(page) == 1 && !pool.node(page).valid()));
      ++holders[page.value];
    }
  }
  return holders;
}

void PagedCache::check_invariants(std::span<const Lease> leases) const {
  int resident_pages = 0;
  for (int group = 0; group < group_count(); ++group) {
    const PagePool& pool = groups_[group].pool;
    pool.check_invariants(count_holders(group, leases));
    for (PageId page(0); page.value < pool.size(); ++page.value) {
      if (pool.node(page).valid()) {
        SAPWOOD_CHECK(tree_.residency(pool.node(page), group).device == page);
        ++resident_pages;
      }
    }
  }
  const auto pins = std::count_if(leases.begin(), leases.end(),
                                  [](const Lease& lease) { return lease.tip.valid(); });
  tree_.check_invariants(static_cast<int>(pins), resident_pages);
}

}  // namespace sapwood
