// The host's copies of the tree's pages, and every transfer between tiers.
//
// A host page joins its node when its transfer begins, and is held until that ends. One that is
// being backed up may be restored at once, since the step follows the backup on the device. One
// that is being loaded is in transit: nothing reads it until storage has vouched for it.
//
// A backup holds no device page. If the page is evicted first, later steps follow the backup
// instead.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "format/cache_layout.h"
#include "sched/options.h"
#include "sched/page_pool.h"
#include "sched/prefix_tree.h"
#include "step/transfer.h"

namespace sapwood {

// Where a page of the tree can be had, nearest first.
enum class Tier : uint8_t {
  kDevice,
  kHost,
  kStorage,  // on the host, where it was loaded and has not been used since
  kPeer,     // likewise, from a prefill server
  kInTransit,
  kNowhere,
};

class HostTier {
 public:
  // In tokens of the group with the largest pool. Snapshots do not count.
  struct Usage {
    int64_t used_tokens = 0;
    int64_t total_tokens = 0;
  };

  // With no `pages`, there is no such tier, and every event is ignored.
  HostTier(const CacheLayout& layout, std::span<const int> pages, WritePolicy policy,
           PrefixTree& tree);

  bool exists() const { return !groups_.empty(); }
  Usage usage() const;
  // A pool starts with no pages to use. These are the numbers that it may use from now on.
  void grow(std::span<const int> usable_pages);
  void set_write_policy(WritePolicy policy) { policy_ = policy; }
  // Also forgets what storage was known to hold.
  void set_storage(bool attached);

  Tier nearest(NodeId node, int group) const {
    const Residency& residency = tree_.residency(node, group);
    if (residency.device.valid()) {
      return Tier::kDevice;
    }
    return residency.host.valid() ? groups_[group].copies[residency.host.value].tier
                                  : Tier::kNowhere;
  }

  // What befalls a node's page. Each may begin a backup or a store, as the write policy has it.
  void on_computed(NodeId node, int group);
  void on_reused(NodeId node, int group);
  void on_evicting(NodeId node, int group);
  // Makes the node's host page the last to be evicted.
  void touch(NodeId node, int group);

  // Keeps the node's host page for a restore in this step.
  void hold_for_restore(NodeId node, int group, StepId step);
  void pass_fence(StepId completed);
  // The backup that the next step must follow, if there is one.
  TransferId awaited_backup() const;

  TransferId look_up(std::vector<TransferPage> pages);
  int available_pages(int group) const { return groups_[group].pool.available_pages(); }
  // Adds a page to the load that is being gathered, if the host has room.
  void load(NodeId node, int group) { fetch(Transfer::Kind::kLoad, node, group); }
  void end_load() { gathering_.erase(Transfer::Kind::kLoad); }

  // Begins the load that `receive` adds to.
  void begin_receiving(RequestId request);
  void receive(NodeId node, int group) { fetch(Transfer::Kind::kReceive, node, group); }

  // Offers the node's page to the request's decode server, if the host has room for it.
  void offer(RequestId request, NodeId node, int group);
  void end_offers(RequestId request);

  std::vector<Transfer> take_transfers();
  // Gives the transfer back, unless it had been abandoned.
  std::optional<Transfer> finish(const TransferResult& result);
  int transfers_in_flight() const { return static_cast<int>(in_flight_.size()); }

  // Precedes the clearing of the tree.
  void flush();
  // Returns the number of pages that are in the tree.
  int check_invariants() const;

 private:
  // What is known of a host page that has a node.
  struct Copy {
    Tier tier = Tier::kHost;
    int32_t stored_in = 0;  // the era in which it went to storage, or came from there
    TransferId backup;
  };

  struct Group {
    int tokens_per_page = 0;
    PagePool pool;
    std::vector<Copy> copies;
    int storing_pages = 0;
  };

  struct Restore {
    StepId fence;
    int group = 0;
    PageId page;
  };

  void fetch(Transfer::Kind kind, NodeId node, int group);
  Transfer& gathering_offer(RequestId request);
  void release_pages(const Transfer& transfer);
  void keep(NodeId node, int group, bool backs_up);
  void store(int group, PageId page);
  PageId give_page(NodeId node, int group);
  void drop(int group, PageId page);
  Transfer& gathering(Transfer::Kind kind);
  void finish_page(Transfer::Kind kind, const TransferPage& page, bool succeeded);

  PrefixTree& tree_;
  WritePolicy policy_;
  std::vector<Group> groups_;
  bool has_storage_ = false;
  int32_t storage_era_ = 0;
  std::deque<Restore> restores_;  // in the order of their fences

  std::map<TransferId, Transfer> in_flight_;
  std::map<TransferId, Transfer> abandoned_;        // they still hold their pages
  std::map<Transfer::Kind, TransferId> gathering_;  // those that may still gain pages
  TransferId first_untaken_{0};
  TransferId next_transfer_{0};
  TransferId last_backup_;
  TransferId awaited_backup_;
};

}  // namespace sapwood
