// The scheduler's events, and the rows of a step: how they are planned and what their results do.
#include "sched/scheduler.h"

#include <algorithm>
#include <utility>

#include "base/check.h"

namespace sapwood {

Scheduler::Scheduler(const CacheLayout& layout, const StepLimits& limits,
                     const SchedulerOptions& options)
    : layout_(layout),
      limits_(limits),
      options_(options),
      cache_(layout, limits.pages, options),
      prefetcher_(layout_, cache_.tree(), cache_.host()),
      max_sequence_tokens_(std::min(limits.context_tokens, cache_.max_sequence_tokens())),
      growth_(options.conservativeness),
      waiting_(options.policy, options.seed),
      slots_(limits.slots),
      leases_(limits.slots) {
  SAPWOOD_CHECK(limits.slots > 0 && limits.step_tokens > 0 && limits.max_advance > 0);
  SAPWOOD_CHECK(options.pipeline_depth > 0 && options.conservativeness >= 0);
  for (int slot = limits.slots - 1; slot >= 0; --slot) {
    free_slots_.emplace_back(slot);
  }
}

void Scheduler::submit(Request request) {
  SAPWOOD_CHECK(!request.prompt.empty() && request.max_new_tokens >= 0);
  SAPWOOD_CHECK(std::ssize(request.prompt) + std::max(request.max_new_tokens, 1) - 1 <=
                max_sequence_tokens_);
  const RequestId id = request.id;
  const auto [entry, is_new] =
      sequences_.emplace(id, Sequence(std::move(request), arrivals_++, layout_.lookahead));
  SAPWOOD_CHECK(is_new);
  if (const auto announcement = announced_.extract(id)) {
    entry->second.handoff = announcement.mapped();
    offered_tokens_ += entry->second.offered_tokens();
  }
  waiting_.add(entry->second);
}

std::optional<StepPlan> Scheduler::plan() {
  if (prefetcher_.is_on()) {
    prefetcher_.serve(waiting_.candidates(cache_));
  }
  if (steps_in_flight() == options_.pipeline_depth || sequences_.empty()) {
    return std::nullopt;
  }
  growth_.on_queue(waiting_.size(), static_cast<int>(running_.size()));
  preempt();
  Draft draft{.plan = {.id = next_step_}, .spare_tokens = limits_.step_tokens};
  draft.plan.rows.reserve(std::min(slots_.size(), sequences_.size()));
  // Retraction shortens `running_` from its end while these loops run.
  for (size_t index = 0; index < running_.size() && draft.spare_tokens > 0; ++index) {
    if (slots_[running_[index].value].decoding) {
      plan_decoding(running_[index], draft);
    }
  }
  draft.spare_tokens = std::min(draft.spare_tokens, prompt_pace());
  for (size_t index = 0; index < running_.size() && draft.spare_tokens > 0; ++index) {
    if (!slots_[running_[index].value].decoding) {
      plan_known_tokens(running_[index], draft);
    }
  }
  admit_waiting(draft);
  if (draft.plan.rows.empty()) {
    SAPWOOD_CHECK(draft.plan.restores.empty() &&
                  (!in_flight_.empty() || transfers_in_flight() > 0));
    return std::nullopt;
  }
  draft.plan.after_backup = cache_.host().awaited_backup();
  std::vector<RowInFlight>& rows = in_flight_.emplace_back();
  rows.reserve(draft.plan.rows.size());
  for (const StepRow& row : draft.plan.rows) {
    rows.push_back({row.slot, row.token_count, row.samples});
  }
  ++next_step_.value;
  growth_.on_step();
  return std::move(draft.plan);
}

// A continuing row needs room for its largest advance. Where that is lacking, as at the end of the
// context, the sequence waits for its last sample and feeds it as a known token. So does one
// whose ban on stop tokens would end in the middle of an advance.
void Scheduler::plan_decoding(SlotId id, Draft& draft) {
  const Slot& slot = slots_[id.value];
  if (slot.samples_in_flight >= slot.sequence->remaining_samples()) {
    return;
  }
  const int end = slot.planned_tokens + limits_.max_advance;
  const bool has_pages = end <= cache_.reach(leases_[id.value]);
  draft.short_of_pages |= !has_pages;
  const int most_samples = (slot.samples_in_flight + 1) * limits_.max_advance;
  const bool may_continue =
      limits_.max_advance == 1 || !slot.sequence->ban_may_end_within(most_samples);
  if (may_continue && has_pages && end <= max_sequence_tokens_) {
    add_row(id, {.samples = true}, draft);
  } else if (slot.rows_in_flight == 0) {
    plan_known_tokens(id, draft);
  }
}

void Scheduler::plan_known_tokens(SlotId id, Draft& draft) {
  const Slot& slot = slots_[id.value];
  const Lease& lease = leases_[id.value];
  const Sequence& sequence = *slot.sequence;
  const int start = slot.planned_tokens;
  const int wanted_end =
      std::min(start + std::min(sequence.known_tokens() - start, draft.spare_tokens),
               cache_.next_snapshot_position(lease, start));
  draft.short_of_pages |= cache_.reach(lease) < wanted_end;
  while (cache_.reach(lease) == start) {
    if (!retract_for(id, draft.plan.id)) {
      return;
    }
  }
  const int end = std::min(wanted_end, cache_.reach(lease));
  StepRow row{.token_count = end - start, .samples = end == sequence.known_tokens()};
  const int scored_start = std::max(start, sequence.next_scored_position());
  row.scored_count = std::max(std::min(end, sequence.prompt_tokens - 1) - scored_start, 0);
  if (!row.samples) {
    row.next_prompt_token = sequence.tokens[end];
  }
  draft.plan.tokens.insert(draft.plan.tokens.end(), sequence.tokens.begin() + start,
                           sequence.tokens.begin() + end);
  draft.has_prefill |= !slot.decoding;
  add_row(id, row, draft);
}

// Completes a row that says what to feed, and books its tokens and pages.
void Scheduler::add_row(SlotId id, StepRow row, Draft& draft) {
  Slot& slot = slots_[id.value];
  Lease& lease = leases_[id.value];
  const Request& request = slot.sequence->request;
  row.slot = id;
  row.generation = slot.generation;
  row.start = slot.planned_tokens;
  row.wants_logprob = row.samples && request.logprobs.output;
  row.top_count = request.logprobs.top_count;
  row.sampling = request.sampling;
  row.request = request.id;
  const std::vector<TokenId>& watched = request.logprobs.watched;
  row.watched_count = static_cast<int>(watched.size());
  draft.plan.watched.insert(draft.plan.watched.end(), watched.begin(), watched.end());
  if (row.samples) {
    describe_sample(slot, row, draft.plan);
  }
  draft.plan.rows.push_back(row);

  const int advance = row.token_count > 0 ? row.token_count : limits_.max_advance;
  const int end = row.start + advance;
  cache_.cover(lease, end, id, draft.plan);
  // A row that speculates may end anywhere from one token a step on, so each step that could stop
  // at the position gets a copy.
  const int least_end = end - (row.token_count > 0 ? 0 : slot.unsure_tokens + advance - 1);
  slot.unsure_tokens = end - least_end;
  if (const int position = cache_.next_snapshot_position(lease, least_end - 1); position <= end) {
    cache_.take_snapshot(lease, position, draft.plan);
  }
  // The executor drafts only as far as the step has room.
  draft.spare_tokens -= std::max(row.token_count, 1);
  slot.planned_tokens = end;
  slot.rows_in_flight += 1;
  slot.samples_in_flight += row.samples ? 1 : 0;
  slot.decoding = row.samples;
  slot.last_step = draft.plan.id;
}

void Scheduler::describe_sample(const Slot& slot, StepRow& row, StepPlan& plan) {
  const Sequence& sequence = *slot.sequence;
  row.masked = sequence.request.masked;
  row.wants_state = sequence.request.wants_states;
  const std::vector<TokenBias>& biases = sequence.next_biases(slot.samples_in_flight);
  row.bias_count = static_cast<int>(biases.size());
  plan.biases.insert(plan.biases.end(), biases.begin(), biases.end());
  if (!slot.decoding && row.sampling.penalties.any()) {
    row.history_count = sequence.known_tokens();
    row.history_prompt_count = sequence.prompt_tokens;
    plan.histories.insert(plan.histories.end(), sequence.tokens.begin(), sequence.tokens.end());
  }
}

void Scheduler::complete(StepResult result) {
  SAPWOOD_CHECK(!in_flight_.empty() && result.id.value == next_step_.value - steps_in_flight());
  const std::vector<RowInFlight> rows = std::move(in_flight_.front());
  in_flight_.pop_front();
  SAPWOOD_CHECK(result.rows.size() == rows.size());
  progress_.reserve(rows.size());
  std::span<const TokenId> samples = result.tokens;
  for (size_t index = 0; index < rows.size(); ++index) {
    const RowInFlight& row = rows[index];
    RowResult& answer = result.rows[index];
    const int least = row.samples ? 1 : 0;
    const int most = row.token_count == 0 ? limits_.max_advance : least;
    SAPWOOD_CHECK(answer.slot == row.slot && answer.token_count <= std::ssize(samples));
    SAPWOOD_CHECK(least <= answer.token_count && answer.token_count <= most);
    Slot& slot = slots_[row.slot.value];
    slot.rows_in_flight -= 1;
    slot.samples_in_flight -= least;
    if (answer.generation == slot.generation) {
      complete_row(result.id, row, answer, samples.first(answer.token_count));
    } else {
      free_if_drained(row.slot);
    }
    samples = samples.subspan(answer.token_count);
  }
  cache_.pass_fence(result.id);
}

void Scheduler::complete_row(StepId step, const RowInFlight& row, RowResult& result,
                             std::span<const TokenId> samples) {
  Slot& slot = slots_[row.slot.value];
  Sequence& sequence = *slot.sequence;
  if (row.token_count > 0) {
    slot.confirmed_tokens += row.token_count;
    sequence.add_prompt_scores(std::move(result.prompt));
  } else {
    slot.confirmed_tokens += result.token_count;
    slot.planned_tokens -= limits_.max_advance - result.token_count;
    slot.unsure_tokens -= limits_.max_advance - 1;
  }
  std::optional<FinishReason> reason;
  if (row.samples) {
    progress_.push_back(sequence.add_samples(samples, result));
    reason = progress_.back().finish;
  }
  // A row that speculates may have run past the end of the output, where the key ends.
  cache_.confirm(leases_[row.slot.value], sequence.key(slot.confirmed_tokens),
                 StepId(next_step_.value - 1));
  cache_.publish_snapshots(leases_[row.slot.value], step, slot.confirmed_tokens);
  if (sequence.handoff == Handoff::kPrefill) {
    cache_.hand_off(leases_[row.slot.value], sequence);
  }
  if (reason) {
    finish(sequence, *reason);
  }
}

void Scheduler::end_early(RequestId id, FinishReason reason) {
  const auto entry = sequences_.find(id);
  if (entry == sequences_.end()) {
    return;
  }
  progress_.push_back(entry->second.report());
  progress_.back().finish = reason;
  finish(entry->second, reason);
}

void Scheduler::finish(Sequence& sequence, FinishReason reason) {
  growth_.on_finish(reason, sequence.output_tokens());
  if (sequence.slot.valid()) {
    vacate_slot(sequence);
  } else {
    waiting_.remove(sequence);
  }
  const RequestId id = sequence.request.id;
  if (sequence.handoff == Handoff::kPrefill) {
    cache_.host().end_offers(id);
  }
  offered_tokens_ -= sequence.offered_tokens();
  sequences_.erase(id);
}

std::vector<Progress> Scheduler::take_progress() {
  return std::exchange(progress_, {});
}

bool Scheduler::flush_cache() {
  if (!running_.empty()) {
    return false;
  }
  for (auto& [id, sequence] : sequences_) {
    sequence.path = {};
  }
  cache_.flush(leases_);
  return true;
}

SchedulerLoad Scheduler::load() const {
  const PagedCache::Usage usage = cache_.usage();
  return {.running_requests = static_cast<int>(running_.size()),
          .waiting_requests = waiting_.size(),
          .used_tokens = usage.held_tokens,
          .cached_tokens = usage.idle_tokens,
          .host = cache_.host().usage()};
}

void Scheduler::check_invariants() const {
  cache_.check_invariants(leases_);
  SAPWOOD_CHECK(running_.size() + waiting_.size() == sequences_.size());
  for (const SlotId id : running_) {
    const Slot& slot = slots_[id.value];
    SAPWOOD_CHECK(slot.sequence->slot == id && slot.confirmed_tokens <= slot.planned_tokens);
    SAPWOOD_CHECK(slot.rows_in_flight > 0 || slot.confirmed_tokens == slot.planned_tokens);
  }
  for (const SlotId id : free_slots_) {
    SAPWOOD_CHECK(slots_[id.value].rows_in_flight == 0 && leases_[id.value].tables.empty());
  }
  const auto draining = std::count_if(slots_.begin(), slots_.end(), [](const Slot& slot) {
    return slot.sequence == nullptr && slot.rows_in_flight > 0;
  });
  SAPWOOD_CHECK(draining == draining_slots());
}

}  // namespace sapwood
