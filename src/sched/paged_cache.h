// Lends pages to running sequences and keeps what they have computed, by each group's retention.
//
// A page enters the tree once it is full and confirmed, and is never written again. A sequence
// holds the tree's own page for each position that it still needs, so in a group that keeps all
// positions a page is never idle for longer than its descendants, and eviction takes leaves first.
// A page that a hit restores from the host is the tree's at once, since steps run in order.
#pragma once

#include <deque>
#include <span>
#include <vector>

#include "format/cache_layout.h"
#include "sched/host_tier.h"
#include "sched/options.h"
#include "sched/page_pool.h"
#include "sched/prefix_tree.h"
#include "sched/sequence.h"
#include "step/plan.h"

namespace sapwood {

// The pages of one running sequence.
struct Lease {
  struct Table {
    std::vector<PageId> pages;  // in a snapshot group, the live state alone
    int first_held = 0;         // those before it are behind the window
    int first_unbound = 0;      // the executor has not been told of those from it on
  };

  // The target of a planned copy. It counts only if its step leaves the sequence at its position.
  struct Snapshot {
    StepId step;
    int position = 0;
    int group = 0;
    PageId page;
  };

  std::vector<Table> tables;  // for each group; empty if the lease is closed
  std::vector<Snapshot> snapshots;
  NodeId tip;  // pinned; the node of the last published page, or the root

  // Counted from position 0, and rising in this order.
  int hit_pages = 0;
  int published_pages = 0;
  int covered_pages = 0;

  // Positions at which a later prompt is likely to resume.
  int branch_position = 0;
  int repeat_position = 0;      // the same prompt, which must feed a token
  int prompt_end_position = 0;  // a longer one; it differs if this one ends with its page
};

class PagedCache {
 public:
  // Each is that of the group where it is largest. Snapshots do not count.
  struct Usage {
    int64_t held_tokens = 0;
    int64_t idle_tokens = 0;
  };

  PagedCache(const CacheLayout& layout, std::span<const int> pool_pages,
             const SchedulerOptions& options);
  PagedCache(const PagedCache&) = delete;
  PagedCache& operator=(const PagedCache&) = delete;

  PrefixTree& tree() { return tree_; }
  HostTier& host() { return host_; }
  const HostTier& host() const { return host_; }

  // The longest sequence that the pools can hold, if it is alone and feeds one token at a time.
  int max_sequence_tokens() const;
  Usage usage() const;

  // Updates the path of a waiting sequence.
  void match(Sequence& sequence) const;
  // The longest part of a path that every group can resume from, on the device or the host.
  int find_hit(const PrefixPath& path) const;
  // What a group would have available after `open`; negative if `open` would not succeed.
  int spare_pages(int group, const PrefixPath& path, int hit_pages) const;

  // Holds the pages of a hit, and plans the restoring of its snapshots and of what the host has.
  TierHits open(Lease& lease, const Sequence& sequence, int hit_pages, StepPlan& plan);
  // The furthest position up to which `cover` can succeed.
  int reach(const Lease& lease) const;
  // Provides pages for the positions before `end`, and plans the bindings that the slot lacks.
  void cover(Lease& lease, int end, SlotId slot, StepPlan& plan);

  // The first position after `start` whose recurrent state is worth keeping.
  int next_snapshot_position(const Lease& lease, int start) const;
  // Plans to copy the state after a row that may end at `position`, if there are pages to spare.
  void take_snapshot(Lease& lease, int position, StepPlan& plan);
  // After `confirm`, for a step that has left `length` positions cached.
  void publish_snapshots(Lease& lease, StepId step, int length);

  // Publishes what is now known to be the key's, and lets go of pages behind windows. Steps up to
  // `fence` have been planned with the lease as it was.
  void confirm(Lease& lease, const PrefixKey& key, StepId fence);
  // Offers a decode server what has been published since the last call, as far as it needs that.
  void hand_off(const Lease& lease, Sequence& sequence);
  // No step in flight may name the lease's pages.
  void close(Lease& lease);

  bool has_fenced_pages() const { return !fenced_.empty(); }
  void pass_fence(StepId completed);

  // Forgets every prefix, on the host too. The leases that are still open may only be closed.
  void flush(std::span<Lease> leases);

  void check_invariants(std::span<const Lease> leases) const;

 private:
  struct Group {
    Retention retention;
    PagePool pool;
  };

  // A hold that ends when a step completes.
  struct Fenced {
    StepId fence;
    int group = 0;
    PageId page;
  };

  int group_count() const { return static_cast<int>(groups_.size()); }
  TierHits count_tier_hits(const PrefixPath& path, int hit_pages) const;
  void hold_hit(Lease& lease, const PrefixPath& path, int group, StepId step);
  void restore_pages(Lease& lease, const PrefixPath& path, int group, StepPlan& plan);
  void restore_state(Lease& lease, int group, StepPlan& plan);
  void refresh_host(const Lease::Table& table, int group);
  PageId allocate(int group);
  void evict(int group);
  void evict_page(NodeId node, int group);
  PageId hold_resident(NodeId node, int group);
  bool offer(NodeId node, int group, PageId page);
  void publish_page(Lease& lease, const PageLabel& label, StepId fence);
  std::vector<int> count_holders(int group, std::span<const Lease> leases) const;

  CacheLayout layout_;
  int page_tokens_;
  bool keeps_prefixes_;
  int snapshot_interval_;  // 0: no snapshots are taken
  std::vector<Group> groups_;
  PrefixTree tree_;
  HostTier host_;
  std::deque<Fenced> fenced_;  // in the order of their fences
};

}  // namespace sapwood
