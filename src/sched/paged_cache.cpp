#include "sched/paged_cache.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "base/arithmetic.h"
#include "base/check.h"
#include "format/snapshot_interval.h"
#include "sched/retention.h"

namespace sapwood {
namespace {

constexpr int64_t kUnlimited = std::numeric_limits<int>::max();

}  // namespace

PagedCache::PagedCache(const CacheLayout& layout, std::span<const int> pool_pages,
                       const SchedulerOptions& options)
    : layout_(layout),
      page_tokens_(layout.page_tokens),
      keeps_prefixes_(options.prefix_cache && !layout.groups.empty()),
      snapshot_interval_(keeps_prefixes_ ? snapshot_interval(layout) : 0),
      tree_(static_cast<int>(layout.groups.size()), layout.page_tokens,
            std::accumulate(pool_pages.begin(), pool_pages.end(), 1) +
                std::accumulate(options.host_pages.begin(), options.host_pages.end(), 0),
            !options.host_pages.empty()),
      host_(layout, options.host_pages, options.write_policy, tree_) {
  SAPWOOD_CHECK(page_tokens_ > 0 && pool_pages.size() == layout.groups.size());
  for (const CacheGroup& group : layout.groups) {
    const Retention& retention = group.retention;
    SAPWOOD_CHECK(retention.kind == Retention::Kind::kAll || retention.tokens > 0);
    const int pages = pool_pages[groups_.size()];
    groups_.push_back({retention, PagePool(pages, pages)});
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
  for (const int position :
       {lease.branch_position, lease.repeat_position, lease.prompt_end_position}) {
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
      lease.snapshots.push_back({plan.id, position, group, target});
      plan.copies_after.push_back({group, lease.tables[group].pages[0], target});
    }
  }
}

void PagedCache::confirm(Lease& lease, const PrefixKey& key, StepId fence) {
  const int length = key.positions;
  while (keeps_prefixes_ && (lease.published_pages + 1) * page_tokens_ <= length) {
    publish_page(lease, key.label(lease.published_pages, page_tokens_), fence);
  }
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
    refresh_host(table, group);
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

// Gives the host's copies of a table's pages the order that these are about to have, and replaces
// those that the host lacks.
void PagedCache::refresh_host(const Lease::Table& table, int group) {
  if (!host_.exists()) {
    return;
  }
  std::vector<NodeId> nodes;
  for (const PageId page : std::span(table.pages).subspan(table.first_held)) {
    if (const NodeId node = groups_[group].pool.node(page); node.valid()) {
      nodes.push_back(node);
    }
  }
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    host_.touch(*node, group);
  }
  for (const NodeId node : nodes) {
    host_.on_computed(node, group);
  }
}

void PagedCache::pass_fence(StepId completed) {
  host_.pass_fence(completed);
  while (!fenced_.empty() && fenced_.front().fence <= completed) {
    groups_[fenced_.front().group].pool.release(fenced_.front().page);
    fenced_.pop_front();
  }
}

void PagedCache::flush(std::span<Lease> leases) {
  for (auto& [retention, pool] : groups_) {
    pool.detach_all();
  }
  host_.flush();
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
  evict_page(node, group);
  // No hit can pass a gap in a group that keeps all positions, so the node's other pages go too.
  if (retention.kind == Retention::Kind::kAll && !tree_.residency(node, group).host.valid()) {
    for (int other = 0; other < group_count(); ++other) {
      if (tree_.residency(node, other).device.valid()) {
        evict_page(node, other);
      }
    }
  }
  tree_.prune(node);
}

void PagedCache::evict_page(NodeId node, int group) {
  host_.on_evicting(node, group);
  groups_[group].pool.detach(std::exchange(tree_.residency(node, group).device, PageId()));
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
  host_.on_computed(node, group);
  return true;
}

void PagedCache::publish_page(Lease& lease, const PageLabel& label, StepId fence) {
  const int index = lease.published_pages++;
  lease.tip = tree_.descend(lease.tip, label);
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

void PagedCache::publish_snapshots(Lease& lease, StepId step, int length) {
  const bool is_at_tip = length == lease.published_pages * page_tokens_;
  while (!lease.snapshots.empty() && lease.snapshots.front().step == step) {
    const Lease::Snapshot snapshot = lease.snapshots.front();
    lease.snapshots.erase(lease.snapshots.begin());
    if (is_at_tip && snapshot.position == length) {
      offer(lease.tip, snapshot.group, snapshot.page);
    }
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
  int resident_pages = host_.check_invariants();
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
