#include "sched/page_pool.h"

#include "base/check.h"

namespace sapwood {

PagePool::PagePool(int pages, int usable_pages) : entries_(pages + 1) {
  entries_.back().older = pages;
  entries_.back().newer = pages;
  free_.reserve(pages);
  grow(usable_pages);
}

void PagePool::grow(int usable_pages) {
  SAPWOOD_CHECK(usable_pages_ <= usable_pages && usable_pages <= size());
  for (int page = usable_pages - 1; page >= usable_pages_; --page) {
    free_.emplace_back(page);
  }
  usable_pages_ = usable_pages;
}

PageId PagePool::take() {
  SAPWOOD_CHECK(!free_.empty());
  const PageId page = free_.back();
  free_.pop_back();
  entries_[page.value].holders = 1;
  return page;
}

void PagePool::hold(PageId page) {
  SAPWOOD_CHECK(node(page).valid());
  if (entries_[page.value].holders++ == 0) {
    unlink_idle(page);
  }
}

void PagePool::release(PageId page) {
  Entry& entry = entries_[page.value];
  SAPWOOD_CHECK(entry.holders > 0);
  if (--entry.holders > 0) {
    return;
  }
  if (entry.node.valid()) {
    link_idle(page);
  } else {
    free_.push_back(page);
  }
}

void PagePool::attach(PageId page, NodeId node) {
  Entry& entry = entries_[page.value];
  SAPWOOD_CHECK(entry.holders == 1 && !entry.node.valid());
  entry.node = node;
}

void PagePool::detach(PageId page) {
  Entry& entry = entries_[page.value];
  SAPWOOD_CHECK(entry.node.valid());
  entry.node = NodeId();
  if (entry.holders == 0) {
    unlink_idle(page);
    free_.push_back(page);
  }
}

void PagePool::detach_all() {
  for (PageId page(size() - 1); page.valid(); --page.value) {
    if (node(page).valid()) {
      detach(page);
    }
  }
}

void PagePool::link_idle(PageId page) {
  Entry& entry = entries_[page.value];
  entry.older = entries_.back().older;
  entry.newer = size();
  entries_[entry.older].newer = page.value;
  entries_.back().older = page.value;
  ++idle_pages_;
}

void PagePool::unlink_idle(PageId page) {
  const Entry& entry = entries_[page.value];
  entries_[entry.older].newer = entry.newer;
  entries_[entry.newer].older = entry.older;
  --idle_pages_;
  __builtin_prefetch(&entries_[entries_[entry.newer].newer]);  // eviction walks this way
}

void PagePool::check_invariants(std::span<const int> holders) const {
  std::vector<int> listings(size());
  for (const PageId page : free_) {
    SAPWOOD_CHECK(!node(page).valid());
    ++listings[page.value];
  }
  int idle = 0;
  for (int page = entries_.back().newer; page != size(); page = entries_[page].newer) {
    SAPWOOD_CHECK(entries_[page].node.valid() && idle < idle_pages_);
    ++listings[page];
    ++idle;
  }
  SAPWOOD_CHECK(idle == idle_pages_);
  for (int page = 0; page < size(); ++page) {
    SAPWOOD_CHECK(entries_[page].holders == holders[page]);
    SAPWOOD_CHECK(listings[page] == (holders[page] == 0 && page < usable_pages_ ? 1 : 0));
  }
}

}  // namespace sapwood
