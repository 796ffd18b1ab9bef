// How the scheduler gives slots to sequences, and takes them back.
#include <algorithm>
#include <set>
#include <string_view>
#include <utility>

#include "base/arithmetic.h"
#include "sched/scheduler.h"

namespace sapwood {
namespace {

// A shorter shared prefix is computed twice rather than waited for.
constexpr int kPrefixWorthWaitingTokens = 32;

// A smaller lead in priority only orders the queue.
constexpr int kPriorityWorthPreempting = 10;

}  // namespace

// Retracts one sequence at a time, until the first in line has a slot and pages.
void Scheduler::preempt() {
  if (waiting_.size() == 0 || running_.empty() || draining_slots() > 0) {
    return;
  }
  Sequence& first = waiting_.first();
  const Sequence& last = *slots_[running_.back().value].sequence;
  if (first.request.priority <= last.request.priority + kPriorityWorthPreempting) {
    return;
  }
  cache_.match(first);
  if (prefetcher_.judge(first) != Prefetcher::Verdict::kReady) {
    return;
  }
  Forecast forecast = forecast_running();
  if (free_slots_.empty() || !has_room_for_adapter(first) ||
      !pools_can_hold(first, cache_.find_hit(first.path), forecast)) {
    retract_last();
  }
}

void Scheduler::admit_waiting(Draft& draft) {
  const auto has_room = [&] {
    return draft.spare_tokens > 0 && !draft.short_of_pages && !free_slots_.empty();
  };
  if (waiting_.size() == 0 || !has_room()) {
    return;
  }
  Forecast forecast = forecast_running();
  std::vector<SlotId> prefilling;
  const auto note_if_prefilling = [&](SlotId id) {
    if (slots_[id.value].confirmed_tokens < slots_[id.value].sequence->prompt_tokens) {
      prefilling.push_back(id);
    }
  };
  std::for_each(running_.begin(), running_.end(), note_if_prefilling);
  for (Sequence* sequence : waiting_.candidates(cache_)) {
    cache_.match(*sequence);
    const Prefetcher::Verdict verdict = prefetcher_.judge(*sequence);
    if (verdict == Prefetcher::Verdict::kQueued) {
      return;
    }
    if (verdict == Prefetcher::Verdict::kWaits || prefix_is_coming(*sequence, prefilling)) {
      continue;
    }
    const int hit_pages = cache_.find_hit(sequence->path);
    const int missing_tokens = sequence->known_tokens() - hit_pages * layout_.page_tokens;
    const bool awaits_next_step =
        !options_.chunked_prefill && draft.has_prefill && missing_tokens > draft.spare_tokens;
    // No request passes one that does not fit, or a large one could wait for ever.
    if (awaits_next_step || !has_room_for_adapter(*sequence) ||
        !pools_can_hold(*sequence, hit_pages, forecast)) {
      return;
    }
    const SlotId id = occupy_slot(*sequence, hit_pages, draft.plan);
    plan_known_tokens(id, draft);
    if (!has_room()) {
      return;
    }
    forecast.add(demand_of(id));
    note_if_prefilling(id);
  }
}

Forecast Scheduler::forecast_running() const {
  Forecast forecast(layout_.page_tokens, options_.pipeline_depth * limits_.max_advance);
  for (const SlotId id : running_) {
    forecast.add(demand_of(id));
  }
  return forecast;
}

Demand Scheduler::demand_of(SlotId id) const {
  const Slot& slot = slots_[id.value];
  return {.confirmed_tokens = slot.confirmed_tokens,
          .known_tokens = slot.sequence->known_tokens(),
          .growth_tokens = growth_.growth_tokens(*slot.sequence),
          .hit_pages = leases_[id.value].hit_pages,
          .covered_pages = leases_[id.value].covered_pages};
}

bool Scheduler::pools_can_hold(const Sequence& sequence, int hit_pages, Forecast& forecast) const {
  if (free_slots_.size() == slots_.size()) {
    return true;  // alone, every request fits
  }
  const Demand newcomer{.confirmed_tokens = hit_pages * layout_.page_tokens,
                        .known_tokens = sequence.known_tokens(),
                        .growth_tokens = growth_.growth_tokens(sequence),
                        .hit_pages = hit_pages,
                        .covered_pages = hit_pages};
  for (int group = 0; group < std::ssize(layout_.groups); ++group) {
    const int spare_pages = cache_.spare_pages(group, sequence.path, hit_pages);
    if (!forecast.has_room_for(newcomer, layout_.groups[group].retention, spare_pages)) {
      return false;
    }
  }
  return true;
}

bool Scheduler::has_room_for_adapter(const Sequence& sequence) const {
  const std::string& wanted = sequence.request.adapter_identity;
  if (wanted.empty() || options_.max_adapters == 0) {
    return true;
  }
  std::set<std::string_view> others;
  for (const SlotId id : running_) {
    const std::string& adapter = slots_[id.value].sequence->request.adapter_identity;
    if (adapter == wanted) {
      return true;
    }
    if (!adapter.empty()) {
      others.insert(adapter);
    }
  }
  return std::ssize(others) < options_.max_adapters;
}

// Whether a running prompt stands where this one's match ends, and is about to extend that match.
bool Scheduler::prefix_is_coming(const Sequence& sequence,
                                 std::span<const SlotId> prefilling) const {
  const std::vector<TokenId>& tokens = sequence.tokens;
  const int start = sequence.path.pages() * layout_.page_tokens;
  const int end = start + round_up(kPrefixWorthWaitingTokens, layout_.page_tokens);
  if (sequence.path.nodes.empty() || end > sequence.reusable_key().positions) {
    return false;
  }
  return std::any_of(prefilling.begin(), prefilling.end(), [&](SlotId id) {
    const Sequence& other = *slots_[id.value].sequence;
    return leases_[id.value].tip == sequence.path.nodes.back() && end <= other.prompt_tokens &&
           std::equal(tokens.begin() + start, tokens.begin() + end, other.tokens.begin() + start);
  });
}

SlotId Scheduler::occupy_slot(Sequence& sequence, int hit_pages, StepPlan& plan) {
  const SlotId id = free_slots_.back();
  free_slots_.pop_back();
  const auto stays_ahead = [&](SlotId other) {
    return slots_[other.value].sequence->request.priority >= sequence.request.priority;
  };
  running_.insert(std::partition_point(running_.begin(), running_.end(), stays_ahead), id);
  waiting_.remove_admitted(sequence);
  const TierHits tier_hits = cache_.open(leases_[id.value], sequence, hit_pages, plan);

  const int hit_tokens = hit_pages * layout_.page_tokens;
  Slot& slot = slots_[id.value];
  slot = {.sequence = &sequence,
          .generation = slot.generation,
          .confirmed_tokens = hit_tokens,
          .planned_tokens = hit_tokens};
  sequence.slot = id;
  sequence.path = {};
  sequence.prefetch = {.stage = Prefetch::Stage::kAnswered};
  if (sequence.retractions == 0) {
    sequence.cached_tokens = hit_tokens - tier_hits.peer_tokens;
    sequence.tier_hits = tier_hits;
  }
  return id;
}

// Sends the last running sequence back to the queue, unless waiting may bring `needy` a page. Only
// an earlier sequence displaces a later, so the first always gets to its end.
bool Scheduler::retract_for(SlotId needy, StepId step) {
  const bool pages_are_coming =
      slots_[needy.value].rows_in_flight > 0 || draining_slots() > 0 || cache_.has_fenced_pages();
  const Slot& last = slots_[running_.back().value];
  if (pages_are_coming || running_.back() == needy || last.last_step == step) {
    return false;
  }
  retract_last();
  growth_.on_retraction();
  return true;
}

void Scheduler::retract_all() {
  while (!running_.empty()) {
    retract_last();
  }
}

void Scheduler::retract_last() {
  Sequence& sequence = *slots_[running_.back().value].sequence;
  vacate_slot(sequence);
  ++sequence.retractions;
  waiting_.add(sequence);
}

void Scheduler::vacate_slot(Sequence& sequence) {
  const SlotId id = std::exchange(sequence.slot, SlotId());
  running_.erase(std::find(running_.begin(), running_.end(), id));
  slots_[id.value].sequence = nullptr;
  ++slots_[id.value].generation;
  free_if_drained(id);
}

void Scheduler::free_if_drained(SlotId id) {
  if (slots_[id.value].rows_in_flight == 0) {
    cache_.close(leases_[id.value]);
    free_slots_.push_back(id);
  }
}

int Scheduler::draining_slots() const {
  return static_cast<int>(slots_.size() - running_.size() - free_slots_.size());
}

}  // namespace sapwood
