// Brings the prefixes of waiting sequences from storage or a prefill server to the host, and says
// how long they wait.
//
// A lookup finds the longest hit that storage would allow. Loads then fetch just the pages that
// this hit lacks, in parts, so that a sequence which stops waiting has the use of what came. A
// failure shortens the hit.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "format/cache_layout.h"
#include "sched/host_tier.h"
#include "sched/options.h"
#include "sched/prefix_tree.h"
#include "sched/sequence.h"

namespace sapwood {

class Prefetcher {
 public:
  enum class Verdict : uint8_t {
    kReady,
    kWaits,   // others may pass it
    kQueued,  // its prefetch waits until those ahead of it have been admitted
  };

  // The layout must outlive it.
  Prefetcher(const CacheLayout& layout, PrefixTree& tree, HostTier& host)
      : layout_(layout), tree_(tree), host_(host) {}

  bool is_on() const { return policy_ || has_peers_; }
  void expect_peers() { has_peers_ = true; }
  void set_policy(const std::optional<StoragePolicy>& policy) { policy_ = policy; }
  void set_time(double seconds) { now_seconds_ = seconds; }

  // Begins lookups for the first in line, as far as the host could keep what they bring.
  void serve(std::span<Sequence* const> line);
  // The sequence's path must be up to date.
  Verdict judge(const Sequence& sequence) const;
  // The earliest time at which one of the last line stops waiting.
  std::optional<double> next_deadline() const;

  // Whom a lookup was for. It may be asked once.
  RequestId take_asker(TransferId lookup);
  void on_answer(Sequence& sequence, const Transfer& lookup, const std::vector<bool>& found);

 private:
  int group_count() const { return static_cast<int>(layout_.groups.size()); }
  bool is_known(const PrefixPath& path, int page, int group) const;
  int known_hit(const PrefixPath& path) const;
  bool is_worth_fetching(int pages) const;
  void look_up(Sequence& sequence, int known_pages);
  void receive(Sequence& sequence);
  int loadable_pages(const Sequence& sequence) const;
  void load(const Sequence& sequence, int hit_pages, bool from_peer);

  const CacheLayout& layout_;
  PrefixTree& tree_;
  HostTier& host_;
  std::optional<StoragePolicy> policy_;
  bool has_peers_ = false;
  double now_seconds_ = 0;
  std::optional<double> next_deadline_;
  std::map<TransferId, RequestId> askers_;
};

}  // namespace sapwood
