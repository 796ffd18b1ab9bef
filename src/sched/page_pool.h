// The page ids of one cache group in one tier. A page is free, held by sequences or transfers, or
// idle: held by none and kept for the prefix tree. An operation on a page takes constant time.
#pragma once

#include <span>
#include <vector>

#include "sched/prefix_tree.h"
#include "step/plan.h"

namespace sapwood {

class PagePool {
 public:
  PagePool(int pages, int usable_pages);

  void grow(int usable_pages);

  int size() const { return static_cast<int>(entries_.size()) - 1; }
  int usable_pages() const { return usable_pages_; }
  int free_pages() const { return static_cast<int>(free_.size()); }
  int idle_pages() const { return idle_pages_; }
  int available_pages() const { return free_pages() + idle_pages(); }

  int holders(PageId page) const { return entries_[page.value].holders; }
  NodeId node(PageId page) const { return entries_[page.value].node; }
  PageId longest_idle() const { return PageId(entries_.back().newer); }

  // A free page, now held once. The one freed last goes first, so untouched memory stays so.
  PageId take();
  void hold(PageId page);
  void release(PageId page);

  // A page with a node becomes idle, not free, when its last holder releases it.
  void attach(PageId page, NodeId node);
  void detach(PageId page);
  void detach_all();

  // Aborts unless each page has the given number of holders, and is on the right list.
  void check_invariants(std::span<const int> holders) const;

 private:
  struct Entry {
    int32_t holders = 0;
    NodeId node;
    int32_t older = 0;
    int32_t newer = 0;
  };

  void link_idle(PageId page);
  void unlink_idle(PageId page);

  std::vector<Entry> entries_;  // the last is no page: it closes the ring of idle ones
  std::vector<PageId> free_;
  int usable_pages_ = 0;
  int idle_pages_ = 0;
};

}  // namespace sapwood
