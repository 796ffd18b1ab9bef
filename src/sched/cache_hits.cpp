// How the paged cache finds a hit, and brings it together on the device.
#include <algorithm>
#include <utility>

#include "sched/paged_cache.h"
#include "sched/retention.h"

namespace sapwood {

void PagedCache::match(Sequence& sequence) const {
  tree_.match(sequence.reusable_key(), sequence.path);
}

int PagedCache::find_hit(const PrefixPath& path) const {
  return longest_hit(layout_, path.pages(), [&](int page, int group) {
    return host_.nearest(path.node_of_page(page), group) < Tier::kInTransit;
  });
}

int PagedCache::spare_pages(int group, const PrefixPath& path, int hit_pages) const {
  const auto& [retention, pool] = groups_[group];
  int spare = pool.available_pages() - (keeps_snapshots(retention) ? 1 : 0);
  for (int index = first_needed_page(retention, hit_pages * page_tokens_, page_tokens_);
       index < hit_pages; ++index) {
    // A snapshot on the host goes straight to the live state.
    const PageId page = tree_.residency(path.node_of_page(index), group).device;
    spare -= (page.valid() ? pool.holders(page) == 0 : !keeps_snapshots(retention)) ? 1 : 0;
  }
  return spare;
}

TierHits PagedCache::open(Lease& lease, const Sequence& sequence, int hit_pages, StepPlan& plan) {
  const PrefixPath& path = sequence.path;
  const TierHits hits = host_.exists() ? count_tier_hits(path, hit_pages) : TierHits{};
  lease = {.tables = std::vector<Lease::Table>(groups_.size()),
           .hit_pages = hit_pages,
           .published_pages = hit_pages,
           .covered_pages = hit_pages,
           .branch_position = path.pages() * page_tokens_,
           .repeat_position = (sequence.prompt_tokens - 1) / page_tokens_ * page_tokens_,
           .prompt_end_position = sequence.prompt_tokens / page_tokens_ * page_tokens_};
  if (hit_pages > 0) {
    lease.tip = path.node_of_page(hit_pages - 1);
    tree_.pin(lease.tip);
  } else if (keeps_prefixes_) {
    lease.tip = tree_.pin_root(sequence.prefix_space);
  }
  // All of the hit is held, in either tier, before anything is evicted for its sake.
  for (int group = 0; group < group_count(); ++group) {
    hold_hit(lease, path, group, plan.id);
  }
  for (int group = 0; group < group_count(); ++group) {
    const Retention& retention = groups_[group].retention;
    if (keeps_snapshots(retention)) {
      restore_state(lease, group, plan);
    } else {
      restore_pages(lease, path, group, plan);
    }
    for (int index = first_needed_page(retention, hit_pages * page_tokens_, page_tokens_);
         index < hit_pages && host_.exists(); ++index) {
      host_.on_reused(path.node_of_page(index), group);
    }
  }
  return hits;
}

// A page counts for the furthest tier that a group needs it from. One that no group needs counts as
// the next one does.
TierHits PagedCache::count_tier_hits(const PrefixPath& path, int hit_pages) const {
  TierHits hits;
  Tier tier = Tier::kDevice;
  for (int index = hit_pages - 1; index >= 0; --index) {
    bool is_needed = false;
    for (int group = 0; group < group_count(); ++group) {
      if (index >=
          first_needed_page(groups_[group].retention, hit_pages * page_tokens_, page_tokens_)) {
        const Tier source = host_.nearest(path.node_of_page(index), group);
        tier = std::exchange(is_needed, true) ? std::max(tier, source) : source;
      }
    }
    hits.host_tokens += tier == Tier::kHost ? page_tokens_ : 0;
    hits.storage_tokens += tier == Tier::kStorage ? page_tokens_ : 0;
    hits.peer_tokens += tier == Tier::kPeer ? page_tokens_ : 0;
  }
  return hits;
}

// Leaves a gap in the table for each page that only the host has.
void PagedCache::hold_hit(Lease& lease, const PrefixPath& path, int group, StepId step) {
  const Retention& retention = groups_[group].retention;
  Lease::Table& table = lease.tables[group];
  const int first = first_needed_page(retention, lease.hit_pages * page_tokens_, page_tokens_);
  if (!keeps_snapshots(retention)) {
    table.first_held = first;
    table.pages.resize(lease.hit_pages);
  }
  for (int index = lease.hit_pages - 1; index >= first; --index) {
    const NodeId node = path.node_of_page(index);
    if (!tree_.residency(node, group).device.valid()) {
      host_.hold_for_restore(node, group, step);
      continue;
    }
    host_.touch(node, group);
    if (keeps_snapshots(retention)) {
      fenced_.push_back({step, group, hold_resident(node, group)});
    } else {
      table.pages[index] = hold_resident(node, group);
    }
  }
}

// Both sides are paired in the order of their ids, so that neighbours stay neighbours.
void PagedCache::restore_pages(Lease& lease, const PrefixPath& path, int group, StepPlan& plan) {
  Lease::Table& table = lease.tables[group];
  std::vector<std::pair<PageId, int>> sources;  // with their places in the table
  std::vector<PageId> targets;
  for (int index = table.first_held; index < lease.hit_pages; ++index) {
    if (!table.pages[index].valid()) {
      sources.emplace_back(tree_.residency(path.node_of_page(index), group).host, index);
      targets.push_back(allocate(group));
    }
  }
  std::sort(sources.begin(), sources.end());
  std::sort(targets.begin(), targets.end());
  for (size_t pair = 0; pair < sources.size(); ++pair) {
    const auto [source, index] = sources[pair];
    table.pages[index] = targets[pair];
    offer(path.node_of_page(index), group, targets[pair]);
    plan.restores.push_back({group, source, targets[pair]});
  }
}

void PagedCache::restore_state(Lease& lease, int group, StepPlan& plan) {
  const PageId live = allocate(group);
  lease.tables[group].pages = {live};
  if (lease.hit_pages == 0) {
    return;
  }
  const auto [device, host] = tree_.residency(lease.tip, group);
  if (device.valid()) {
    plan.copies_before.push_back({group, device, live});
  } else {
    plan.restores.push_back({group, host, live});
  }
}

}  // namespace sapwood
