#include "sched/prefetcher.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "sched/retention.h"

namespace sapwood {
namespace {

constexpr int kTokensPerLoad = 512;

double deadline_after(double now_seconds, const StoragePolicy& policy, int tokens) {
  switch (policy.prefetch) {
    case PrefetchPolicy::kBestEffort:
      return now_seconds;
    case PrefetchPolicy::kTimeout:
      return now_seconds + policy.timeout_seconds +
             policy.timeout_seconds_per_ki_token * tokens / 1024;
    case PrefetchPolicy::kWaitComplete:
      break;
  }
  return std::numeric_limits<double>::infinity();
}

}  // namespace

// What has been loaded is not held, so a long line must not load more than stays in the pool.
void Prefetcher::serve(std::span<Sequence* const> line) {
  next_deadline_.reset();
  int64_t spare_tokens = std::max<int64_t>(host_.usage().total_tokens / 2, 1);
  for (Sequence* sequence : line) {
    Prefetch& prefetch = sequence->prefetch;
    if (prefetch.stage == Prefetch::Stage::kUnasked && spare_tokens > 0) {
      tree_.match(sequence->reusable_key(), sequence->path);
      if (sequence->handoff == Handoff::kDecode) {
        receive(*sequence);
      } else if (policy_) {
        look_up(*sequence, known_hit(sequence->path));
      } else {  // it may share what another sequence is receiving
        prefetch = {Prefetch::Stage::kAnswered, std::numeric_limits<double>::infinity()};
      }
    }
    spare_tokens -= prefetch.tokens;
    if (prefetch.deadline_seconds > now_seconds_ && std::isfinite(prefetch.deadline_seconds)) {
      next_deadline_ =
          std::min(next_deadline_.value_or(prefetch.deadline_seconds), prefetch.deadline_seconds);
    }
  }
}

Prefetcher::Verdict Prefetcher::judge(const Sequence& sequence) const {
  const Prefetch& prefetch = sequence.prefetch;
  if (prefetch.stage == Prefetch::Stage::kReceiving) {
    return Verdict::kWaits;
  }
  const bool never_waits = policy_ ? policy_->prefetch == PrefetchPolicy::kBestEffort : !has_peers_;
  if (never_waits && sequence.handoff != Handoff::kDecode) {
    return Verdict::kReady;
  }
  if (prefetch.stage == Prefetch::Stage::kUnasked) {
    return Verdict::kQueued;
  }
  if (now_seconds_ >= prefetch.deadline_seconds) {
    return Verdict::kReady;
  }
  const auto is_at_hand = [&](int page, int group) {
    return host_.nearest(sequence.path.node_of_page(page), group) < Tier::kInTransit;
  };
  const bool waits =
      prefetch.stage == Prefetch::Stage::kLookingUp ||
      known_hit(sequence.path) > longest_hit(layout_, sequence.path.pages(), is_at_hand);
  return waits ? Verdict::kWaits : Verdict::kReady;
}

std::optional<double> Prefetcher::next_deadline() const {
  return is_on() && next_deadline_ > now_seconds_ ? next_deadline_ : std::nullopt;
}

RequestId Prefetcher::take_asker(TransferId lookup) {
  return askers_.extract(lookup).mapped();
}

void Prefetcher::on_answer(Sequence& sequence, const Transfer& lookup,
                           const std::vector<bool>& found) {
  sequence.prefetch.stage = Prefetch::Stage::kAnswered;
  sequence.prefetch.tokens = 0;
  if (!policy_) {
    return;
  }
  std::vector<bool> stored(static_cast<size_t>(lookup.pages.back().index + 1) * group_count());
  for (size_t index = 0; index < found.size(); ++index) {
    stored[lookup.pages[index].index * group_count() + lookup.pages[index].group] = found[index];
  }
  tree_.match(sequence.reusable_key(), sequence.path);
  const int hit_pages = longest_hit(layout_, loadable_pages(sequence), [&](int page, int group) {
    const int place = page * group_count() + group;
    return is_known(sequence.path, page, group) || (place < std::ssize(stored) && stored[place]);
  });
  if (const int gained_pages = hit_pages - known_hit(sequence.path);
      is_worth_fetching(gained_pages)) {
    sequence.prefetch.tokens = gained_pages * layout_.page_tokens;
    load(sequence, hit_pages, false);
  }
}

// Whether the page is in the tree, if only in transit.
bool Prefetcher::is_known(const PrefixPath& path, int page, int group) const {
  return page < path.pages() && host_.nearest(path.node_of_page(page), group) != Tier::kNowhere;
}

int Prefetcher::known_hit(const PrefixPath& path) const {
  return longest_hit(layout_, path.pages(),
                     [&](int page, int group) { return is_known(path, page, group); });
}

bool Prefetcher::is_worth_fetching(int pages) const {
  return pages > 0 && pages * layout_.page_tokens >= policy_->threshold_tokens;
}

void Prefetcher::look_up(Sequence& sequence, int known_pages) {
  const PrefixKey key = sequence.reusable_key();
  const PrefixPath& path = sequence.path;
  const int page_tokens = layout_.page_tokens;
  const int pages = key.positions / page_tokens;
  // The deadline also bounds the wait for pages that another sequence has asked for.
  sequence.prefetch = {.stage = Prefetch::Stage::kAnswered,
                       .deadline_seconds = deadline_after(now_seconds_, *policy_, key.positions)};
  if (!is_worth_fetching(pages - known_pages)) {
    return;
  }
  std::vector<TransferPage> asked;
  Digest hash = hash_space(key.space);
  for (int page = 0; page < pages; ++page) {
    hash = page < path.pages() ? tree_.hash(path.node_of_page(page))
                               : hash_page(hash, key.label(page, page_tokens));
    for (int group = 0; group < group_count(); ++group) {
      const int first = first_needed_page(layout_.groups[group].retention,
                                          (known_pages + 1) * page_tokens, page_tokens);
      if (page >= first && !is_known(path, page, group)) {
        asked.push_back({.group = group, .index = page, .hash = hash});
      }
    }
  }
  sequence.prefetch.stage = Prefetch::Stage::kLookingUp;
  sequence.prefetch.tokens = (pages - known_pages) * page_tokens;
  askers_.emplace(host_.look_up(std::move(asked)), sequence.request.id);
}

// Even a sequence that lacks nothing claims its room, so that the prefill server can close it.
void Prefetcher::receive(Sequence& sequence) {
  const int hit_pages = loadable_pages(sequence);
  const int gained_pages = std::max(hit_pages - known_hit(sequence.path), 0);
  sequence.prefetch = {Prefetch::Stage::kReceiving, std::numeric_limits<double>::infinity(),
                       gained_pages * layout_.page_tokens};
  host_.begin_receiving(sequence.request.id);
  if (gained_pages > 0) {
    load(sequence, hit_pages, true);
  }
}

// How far a hit may reach, for the host to have room for what it needs at every position.
int Prefetcher::loadable_pages(const Sequence& sequence) const {
  int pages = sequence.reusable_key().positions / layout_.page_tokens;
  for (int group = 0; group < group_count(); ++group) {
    if (layout_.groups[group].retention.kind == Retention::Kind::kAll) {
      int spare_pages = host_.available_pages(group);
      for (int page = 0; page < pages; ++page) {
        const bool needs_room =
            page >= sequence.path.pages() ||
            host_.nearest(sequence.path.node_of_page(page), group) != Tier::kDevice;
        pages = needs_room && --spare_pages < 0 ? page : pages;
      }
    }
  }
  return pages;
}

void Prefetcher::load(const Sequence& sequence, int hit_pages, bool from_peer) {
  const PrefixKey key = sequence.reusable_key();
  const int page_tokens = layout_.page_tokens;
  std::vector<NodeId> nodes;
  NodeId tip = tree_.pin_root(key.space);
  for (int page = 0; page < hit_pages; ++page) {
    tip = nodes.emplace_back(tree_.descend(tip, key.label(page, page_tokens)));
  }
  const auto is_needed = [&](int page, int group) {
    return page >=
           first_needed_page(layout_.groups[group].retention, hit_pages * page_tokens, page_tokens);
  };
  // What the host has of this hit must not make room for the rest.
  for (int page = hit_pages - 1; page >= 0; --page) {
    for (int group = 0; group < group_count(); ++group) {
      if (is_needed(page, group)) {
        host_.touch(nodes[page], group);
      }
    }
  }
  for (int page = 0; page < hit_pages; ++page) {
    for (int group = 0; group < group_count(); ++group) {
      if (is_needed(page, group) && host_.nearest(nodes[page], group) == Tier::kNowhere) {
        from_peer ? host_.receive(nodes[page], group) : host_.load(nodes[page], group);
      }
    }
    if ((page + 1) * page_tokens % kTokensPerLoad == 0 || page + 1 == hit_pages) {
      host_.end_load();
    }
  }
  tree_.unpin(tip);
}

}  // namespace sapwood
