#include "sched/host_tier.h"

#include <algorithm>
#include <utility>

#include "base/check.h"
#include "sched/retention.h"

namespace sapwood {

using enum Transfer::Kind;

HostTier::HostTier(const CacheLayout& layout, std::span<const int> pages, WritePolicy policy,
                   PrefixTree& tree)
    : tree_(tree), policy_(policy) {
  SAPWOOD_CHECK(pages.empty() || pages.size() == layout.groups.size());
  for (const int count : pages) {
    const bool is_state = keeps_snapshots(layout.groups[groups_.size()].retention);
    groups_.push_back(
        {is_state ? 0 : layout.page_tokens, PagePool(count, 0), std::vector<Copy>(count)});
  }
}

HostTier::Usage HostTier::usage() const {
  Usage largest;
  for (const Group& group : groups_) {
    const int64_t tokens = group.tokens_per_page;
    if (group.pool.usable_pages() * tokens > largest.total_tokens) {
      largest = {(group.pool.usable_pages() - group.pool.free_pages()) * tokens,
                 group.pool.usable_pages() * tokens};
    }
  }
  return largest;
}

void HostTier::grow(std::span<const int> usable_pages) {
  for (size_t group = 0; group < groups_.size(); ++group) {
    groups_[group].pool.grow(usable_pages[group]);
  }
}

void HostTier::set_storage(bool attached) {
  SAPWOOD_CHECK(exists() || !attached);
  has_storage_ = attached;
  ++storage_era_;
}

void HostTier::on_computed(NodeId node, int group) {
  keep(node, group, policy_ == WritePolicy::kWriteThrough);
}

void HostTier::on_reused(NodeId node, int group) {
  keep(node, group, policy_ != WritePolicy::kWriteBack);
}

// Under write-through, this catches the pages for which the host had no room before.
void HostTier::on_evicting(NodeId node, int group) {
  keep(node, group, policy_ != WritePolicy::kWriteThroughSelective);
  if (const PageId page = tree_.residency(node, group).host; page.valid()) {
    awaited_backup_ = std::max(awaited_backup_, groups_[group].copies[page.value].backup);
  }
}

void HostTier::touch(NodeId node, int group) {
  if (const PageId page = tree_.residency(node, group).host; page.valid()) {
    groups_[group].pool.hold(page);
    groups_[group].pool.release(page);
  }
}

void HostTier::hold_for_restore(NodeId node, int group, StepId step) {
  const PageId page = tree_.residency(node, group).host;
  Copy& copy = groups_[group].copies[page.value];
  SAPWOOD_CHECK(copy.tier != Tier::kInTransit);
  copy.tier = Tier::kHost;
  awaited_backup_ = std::max(awaited_backup_, copy.backup);
  groups_[group].pool.hold(page);
  restores_.push_back({step, group, page});
}

void HostTier::pass_fence(StepId completed) {
  for (; !restores_.empty() && restores_.front().fence <= completed; restores_.pop_front()) {
    groups_[restores_.front().group].pool.release(restores_.front().page);
  }
}

TransferId HostTier::awaited_backup() const {
  return in_flight_.contains(awaited_backup_) ? awaited_backup_ : TransferId();
}

TransferId HostTier::look_up(std::vector<TransferPage> pages) {
  Transfer& lookup = gathering(kLookup);
  lookup.pages = std::move(pages);
  gathering_.erase(kLookup);
  return lookup.id;
}

void HostTier::fetch(Transfer::Kind kind, NodeId node, int group) {
  if (const PageId page = give_page(node, group); page.valid()) {
    groups_[group].copies[page.value] = {.tier = Tier::kInTransit,
                                         .stored_in = kind == kLoad ? storage_era_ : 0};
    gathering(kind).pages.push_back({.group = group, .host = page, .hash = tree_.hash(node)});
  }
}

void HostTier::begin_receiving(RequestId request) {
  gathering_.erase(kReceive);
  gathering(kReceive).request = request;
}

void HostTier::offer(RequestId request, NodeId node, int group) {
  const Residency& residency = tree_.residency(node, group);
  keep(node, group, residency.device.valid());
  if (const PageId page = residency.host;
      page.valid() && groups_[group].copies[page.value].tier != Tier::kInTransit) {
    groups_[group].pool.hold(page);
    gathering_offer(request).pages.push_back(
        {.group = group, .host = page, .hash = tree_.hash(node)});
  }
}

void HostTier::end_offers(RequestId request) {
  gathering_offer(request).is_last = true;
}

Transfer& HostTier::gathering_offer(RequestId request) {
  if (gathering_.contains(kOffer) && gathering(kOffer).request != request) {
    gathering_.erase(kOffer);
  }
  Transfer& offer = gathering(kOffer);
  offer.request = request;
  return offer;
}

std::vector<Transfer> HostTier::take_transfers() {
  std::vector<Transfer> transfers;
  for (; first_untaken_ < next_transfer_; ++first_untaken_.value) {
    transfers.push_back(in_flight_.at(first_untaken_));
  }
  gathering_.clear();
  return transfers;
}

std::optional<Transfer> HostTier::finish(const TransferResult& result) {
  if (const auto abandoned = abandoned_.extract(result.id)) {
    release_pages(abandoned.mapped());
    return std::nullopt;
  }
  SAPWOOD_CHECK(result.id < first_untaken_ && in_flight_.contains(result.id));
  Transfer transfer = std::move(in_flight_.extract(result.id).mapped());
  SAPWOOD_CHECK(result.succeeded.size() == transfer.pages.size());
  if (transfer.kind != kLookup) {
    for (size_t index = 0; index < transfer.pages.size(); ++index) {
      finish_page(transfer.kind, transfer.pages[index], result.succeeded[index]);
    }
  }
  if (result.is_abandoned) {
    abandoned_.emplace(result.id, transfer);
  } else {
    release_pages(transfer);
  }
  return transfer;
}

// The deepest page goes first, and so will be evicted first.
void HostTier::release_pages(const Transfer& transfer) {
  if (transfer.kind != kLookup) {
    for (auto page = transfer.pages.rbegin(); page != transfer.pages.rend(); ++page) {
      groups_[page->group].pool.release(page->host);
    }
  }
}

void HostTier::finish_page(Transfer::Kind kind, const TransferPage& page, bool succeeded) {
  Group& group = groups_[page.group];
  group.storing_pages -= kind == kStore ? 1 : 0;
  if (kind == kOffer || !group.pool.node(page.host).valid()) {
    return;  // a page has no node once the cache has been flushed
  }
  Copy& copy = group.copies[page.host.value];
  if (kind == kBackup) {
    SAPWOOD_CHECK(succeeded);
    copy.backup = TransferId();
    store(page.group, page.host);
  } else if (kind == kStore) {
    copy.stored_in = succeeded ? copy.stored_in : 0;
  } else if (succeeded) {
    copy.tier = kind == kLoad ? Tier::kStorage : Tier::kPeer;
  } else {
    drop(page.group, page.host);
  }
}

void HostTier::flush() {
  awaited_backup_ = last_backup_;
  for (Group& group : groups_) {
    group.pool.detach_all();
  }
}

// Carries a page as far down the tiers as it may go now.
void HostTier::keep(NodeId node, int group, bool backs_up) {
  if (!exists()) {
    return;
  }
  const Residency& residency = tree_.residency(node, group);
  if (residency.host.valid()) {
    store(group, residency.host);
  } else if (backs_up && give_page(node, group).valid()) {
    Transfer& backup = gathering(kBackup);
    backup.pages.push_back({.group = group, .device = residency.device, .host = residency.host});
    groups_[group].copies[residency.host.value] = {.backup = backup.id};
    last_backup_ = backup.id;
  }
}

// A slow store may tie up half of a pool. A page that is passed over goes when it is next used.
void HostTier::store(int group, PageId page) {
  auto& [tokens_per_page, pool, copies, storing_pages] = groups_[group];
  Copy& copy = copies[page.value];
  if (has_storage_ && copy.stored_in != storage_era_ && !copy.backup.valid() &&
      copy.tier != Tier::kInTransit && 2 * storing_pages < pool.size()) {
    copy.stored_in = storage_era_;
    ++storing_pages;
    pool.hold(page);
    gathering(kStore).pages.push_back(
        {.group = group, .host = page, .hash = tree_.hash(pool.node(page))});
  }
}

// The page is held once. It is invalid if all are held.
PageId HostTier::give_page(NodeId node, int group) {
  PagePool& pool = groups_[group].pool;
  if (pool.available_pages() == 0) {
    return {};
  }
  if (pool.free_pages() == 0) {
    drop(group, pool.longest_idle());
  }
  const PageId page = pool.take();
  pool.attach(page, node);
  tree_.residency(node, group).host = page;
  return page;
}

void HostTier::drop(int group, PageId page) {
  const NodeId node = groups_[group].pool.node(page);
  groups_[group].pool.detach(page);
  tree_.residency(node, group).host = PageId();
  tree_.prune(node);
}

Transfer& HostTier::gathering(Transfer::Kind kind) {
  const auto [entry, is_new] = gathering_.try_emplace(kind, next_transfer_);
  if (is_new) {
    in_flight_[next_transfer_] = {.id = next_transfer_, .kind = kind};
    ++next_transfer_.value;
  }
  return in_flight_.at(entry->second);
}

int HostTier::check_invariants() const {
  int resident_pages = 0;
  for (int group = 0; group < std::ssize(groups_); ++group) {
    const PagePool& pool = groups_[group].pool;
    std::vector<int> holders(pool.size());
    for (const Restore& restore : restores_) {
      if (restore.group == group) {
        ++holders[restore.page.value];
      }
    }
    for (const auto* transfers : {&in_flight_, &abandoned_}) {
      for (const auto& [id, transfer] : *transfers) {
        for (const TransferPage& page : transfer.pages) {
          if (page.group == group && transfer.kind != kLookup) {
            ++holders[page.host.value];
          }
        }
      }
    }
    pool.check_invariants(holders);
    for (PageId page(0); page.value < pool.size(); ++page.value) {
      if (pool.node(page).valid()) {
        const Copy& copy = groups_[group].copies[page.value];
        SAPWOOD_CHECK(tree_.residency(pool.node(page), group).host == page);
        SAPWOOD_CHECK(pool.holders(page) > 0 ||
                      (copy.tier != Tier::kInTransit && !copy.backup.valid()));
        ++resident_pages;
      }
    }
  }
  return resident_pages;
}

}  // namespace sapwood
