#include "sim/rig.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/arithmetic.h"
#include "sim/require.h"

namespace sapwood::sim {
namespace {

// Far more than any test needs, so that a livelock fails and does not hang.
constexpr size_t kMostEvents = 200'000;

void absorb(uint64_t& digest, auto... values) {
  ((digest = random_bits(digest, static_cast<uint64_t>(values))), ...);
}

void absorb_plan(uint64_t& digest, const StepPlan& plan) {
  for (const PageBinding& binding : plan.bindings) {
    absorb(digest, binding.group, binding.slot.value, binding.index, binding.page.value);
  }
  for (const auto* copies : {&plan.copies_before, &plan.copies_after, &plan.restores}) {
    for (const PageCopy& copy : *copies) {
      absorb(digest, copy.group, copy.source.value, copy.target.value);
    }
  }
  for (const StepRow& row : plan.rows) {
    absorb(digest, Rig::request_of(row), row.slot.value, row.generation, row.token_count, row.start,
           row.scored_count, row.samples);
  }
}

bool same_scores(const std::vector<TokenScore>& scores, std::span<const TokenScore> expected) {
  return std::equal(scores.begin(), scores.end(), expected.begin(), expected.end(),
                    [](const TokenScore& a, const TokenScore& b) {
                      return a.token == b.token && a.logprob == b.logprob &&
                             a.top.size() == b.top.size() && a.watched == b.watched;
                    });
}

void append(auto& whole, const auto& part) {
  whole.insert(whole.end(), part.begin(), part.end());
}

int first_other_content(const Request& a, const Request& b) {
  const auto [ours, theirs] = std::ranges::mismatch(
      a.content_spans, b.content_spans, [](const ContentSpan& x, const ContentSpan& y) {
        return x.start == y.start && x.length == y.length && x.hash == y.hash;
      });
  constexpr int kNever = std::numeric_limits<int>::max();
  return std::min(ours == a.content_spans.end() ? kNever : ours->start,
                  theirs == b.content_spans.end() ? kNever : theirs->start);
}

}  // namespace

Scene roomy(const std::vector<Retention>& retentions) {
  Scene scene{.layout = {.page_tokens = 16},
              .limits = {.slots = 8, .step_tokens = 512, .context_tokens = 1024}};
  for (const Retention& retention : retentions) {
    scene.layout.groups.push_back({retention});
    scene.limits.pages.push_back(256);
  }
  return scene;
}

std::vector<TokenId> prompt_of(int length, int variant, int shared) {
  std::vector<TokenId> prompt(length, variant);
  std::fill_n(prompt.begin(), shared, 1000);
  return prompt;
}

Rig::Rig(const Scene& scene)
    : scene_(scene),
      scheduler_(scene.layout, scene.limits, scene.options),
      executor_(scene.layout, scene.limits, scene.options.seed),
      tiers_(executor_, scene.options.host_pages) {
  if (!scene.host_starts_empty) {
    grow_host(scene.options.host_pages);
  }
}

int Rig::submit(Request request, Handoff handoff) {
  const int number = requests();
  request.id = RequestId(number);
  accounts_.push_back({.request = request, .solo = solo_run(request)});
  has_had_storage_ |= handoff != Handoff::kNone;
  apply([request = std::move(request), handoff](Scheduler& scheduler, Answer&) {
    if (handoff != Handoff::kNone) {
      scheduler.announce(request.id, handoff);
    }
    scheduler.submit(request);
  });
  return number;
}

void Rig::end(int request, FinishReason reason) {
  if (!told(request).finish) {
    accounts_[request].ended_by_caller = reason;
  }
  apply([id = RequestId(request), reason](Scheduler& scheduler, Answer&) {
    reason == FinishReason::kAbort ? scheduler.abort(id) : scheduler.stop(id);
  });
  require(told(request).finish.has_value(), "a caller ends a request at once");
}

bool Rig::flush() {
  const bool quiet = scheduler_.load().running_requests == 0;
  const bool flushed = apply([](Scheduler& scheduler, Answer& answer) {
                         answer.flushed = scheduler.flush_cache();
                       }).flushed;
  require(flushed == quiet, "a flush succeeds just when no request runs");
  require(!flushed || scheduler_.load().cached_tokens == 0, "a flush empties the cache");
  flushes_ += flushed ? 1 : 0;
  return flushed;
}

std::optional<StepPlan> Rig::launch() {
  std::optional<StepPlan> plan =
      apply([](Scheduler& scheduler, Answer& answer) { answer.plan = scheduler.plan(); }).plan;
  require(scheduler_.steps_in_flight() <= scene_.options.pipeline_depth, "depth is respected");
  require(scheduler_.steps_in_flight() > 0 || scheduler_.idle() || !tiers_.in_flight().empty(),
          "waiting work is planned");
  if (plan) {
    check_rows(*plan);
    tiers_.prepare(*plan);
    executor_.launch(*plan);
  }
  return plan;
}

void Rig::complete() {
  apply([result = executor_.collect()](Scheduler& scheduler, Answer&) {
    scheduler.complete(result);
  });
}

void Rig::retract_all() {
  apply([](Scheduler& scheduler, Answer&) { scheduler.retract_all(); });
}

void Rig::grow_host(const std::vector<int>& usable_pages) {
  apply([usable_pages](Scheduler& scheduler, Answer&) { scheduler.grow_host(usable_pages); });
}

void Rig::set_storage(const std::optional<StoragePolicy>& policy) {
  has_had_storage_ |= policy.has_value();
  apply([policy](Scheduler& scheduler, Answer&) { scheduler.set_storage(policy); });
}

void Rig::tick(double seconds) {
  apply([seconds](Scheduler& scheduler, Answer&) { scheduler.tick(seconds); });
}

void Rig::finish_transfer(TransferId id, const FakeTiers::Faults& faults) {
  apply([result = tiers_.finish(id, faults)](Scheduler& scheduler, Answer&) {
    scheduler.finish_transfer(result);
  });
}

void Rig::abandon_transfer(TransferId id) {
  const size_t pages = tiers_.in_flight().at(id).pages.size();
  apply([id, pages](Scheduler& scheduler, Answer&) {
    scheduler.finish_transfer({id, std::vector<bool>(pages), true});
  });
}

void Rig::finish_oldest_transfer(const FakeTiers::Faults& faults) {
  finish_transfer(tiers_.in_flight().begin()->first, faults);
}

std::vector<StepPlan> Rig::run(const FakeTiers::Faults& faults) {
  std::vector<StepPlan> plans;
  while (!scheduler_.idle() || !tiers_.in_flight().empty()) {
    while (std::optional<StepPlan> plan = launch()) {
      plans.push_back(std::move(*plan));
    }
    if (scheduler_.steps_in_flight() > 0) {
      complete();
    }
    while (!tiers_.in_flight().empty()) {
      finish_oldest_transfer(faults);
    }
  }
  for (const Account& account : accounts_) {
    require(account.told.finish.has_value(), "every request ends");
  }
  require(scheduler_.load().used_tokens == 0, "an idle scheduler holds no pages");
  return plans;
}

const Progress& Rig::serve(Request request) {
  const int number = submit(std::move(request));
  run();
  return told(number);
}

bool Rig::replays_exactly() const {
  Scheduler scheduler(scene_.layout, scene_.limits, scene_.options);
  uint64_t digest = 0;
  for (const Event& event : log_) {
    play(event, scheduler, digest);
  }
  return digest == digest_;
}

Rig::Answer Rig::play(const Event& event, Scheduler& scheduler, uint64_t& digest) {
  Answer answer;
  event(scheduler, answer);
  answer.progress = scheduler.take_progress();
  answer.transfers = scheduler.take_transfers();
  for (const Transfer& transfer : answer.transfers) {
    for (const TransferPage& page : transfer.pages) {
      absorb(digest, transfer.id.value, transfer.kind, page.group, page.host.value, page.hash[0]);
    }
  }
  const SchedulerLoad load = scheduler.load();
  absorb(digest, answer.flushed, load.running_requests, load.used_tokens, load.cached_tokens);
  if (answer.plan) {
    absorb_plan(digest, *answer.plan);
  }
  for (const Progress& progress : answer.progress) {
    absorb(digest, progress.id.value, progress.tokens.size(), progress.cached_tokens,
           progress.retractions, progress.finish.has_value());
  }
  return answer;
}

Rig::Answer Rig::apply(Event event) {
  require(log_.size() < kMostEvents, "the scheduler makes progress");
  Answer answer = play(log_.emplace_back(std::move(event)), scheduler_, digest_);
  scheduler_.check_invariants();
  for (const Transfer& transfer : answer.transfers) {
    tiers_.start(transfer);
  }
  for (const Progress& progress : answer.progress) {
    fold(progress);
  }
  return answer;
}

void Rig::check_rows(const StepPlan& plan) {
  for (const StepRow& row : plan.rows) {
    Account& account = accounts_[request_of(row)];
    account.first_flushes = account.first_flushes < 0 ? flushes_ : account.first_flushes;
    account.last_flushes = flushes_;
    const Request& request = account.request;
    require(!account.told.finish, "an ended request gets no row");
    require(row.masked == (request.masked && row.samples), "just the samples wait for masks");
    const bool bound_is_exact = row.token_count > 0 || scene_.limits.max_advance == 1;
    require(!bound_is_exact || row.start + std::max(row.token_count, 1) <
                                   std::ssize(request.prompt) + std::max(request.max_new_tokens, 1),
            "no row goes past max_new_tokens");
  }
}

void Rig::fold(const Progress& progress) {
  Account& account = accounts_.at(progress.id.value);
  Progress& told = account.told;
  require(!told.finish, "a request ends once");
  require(progress.finish || !progress.tokens.empty(), "a report has news");
  require(told.tokens.empty() || progress.prompt_scores.empty(), "prompt scores come first, once");
  require(told.tokens.empty() || progress.cached_tokens == told.cached_tokens,
          "cached_tokens is that of the first admission");
  require(progress.retractions >= told.retractions, "retractions are counted");
  require(account.request.wants_states ? std::ranges::equal(progress.states, progress.tokens)
                                       : progress.states.empty(),
          "each token has its state");
  append(told.tokens, progress.tokens);
  append(told.output_scores, progress.output_scores);
  append(told.prompt_scores, progress.prompt_scores);
  told.cached_tokens = progress.cached_tokens;
  told.tier_hits = progress.tier_hits;
  told.retractions = progress.retractions;
  told.finish = progress.finish;
  const std::vector<TokenId>& solo = account.solo.tokens;
  require(told.tokens.size() <= solo.size() &&
              std::equal(told.tokens.begin(), told.tokens.end(), solo.begin()),
          "tokens are those of a solo run");
  if (told.finish) {
    check_end(account);
  }
}

void Rig::check_end(const Account& account) const {
  const auto& [request, solo, told, ended_by_caller, first_flushes, last_flushes] = account;
  require(told.finish == ended_by_caller.value_or(*solo.finish), "the finish reason is right");
  require(ended_by_caller || told.tokens == solo.tokens, "the output is whole");
  const size_t scored = request.logprobs.output ? told.tokens.size() : 0;
  require(same_scores(told.output_scores, std::span(solo.output_scores).first(scored)),
          "output scores are those of a solo run");
  require((ended_by_caller && told.tokens.empty()) ||
              same_scores(told.prompt_scores, solo.prompt_scores),
          "prompt scores are those of a solo run");
  require(told.cached_tokens + told.tier_hits.peer_tokens <= shareable_tokens(account),
          "a hit is of the same identity and epoch");
  require(told.tier_hits.host_tokens + told.tier_hits.storage_tokens <= told.cached_tokens,
          "tiers share out the hit");
}

// The longest prefix that another request of the same space may have cached. Only storage outlasts
// a flush.
int Rig::shareable_tokens(const Account& account) const {
  const Request& request = account.request;
  const std::vector<TokenId>& prompt = request.prompt;
  int longest = 0;
  for (const Account& other : accounts_) {
    if (&other != &account && (has_had_storage_ || other.last_flushes >= account.first_flushes) &&
        other.request.cache_salt == request.cache_salt &&
        other.request.adapter_identity == request.adapter_identity) {
      std::vector<TokenId> tokens = other.request.prompt;
      append(tokens, other.told.tokens);
      const auto end = std::mismatch(prompt.begin(), prompt.end(), tokens.begin(), tokens.end());
      const int shared = std::min(static_cast<int>(end.first - prompt.begin()),
                                  first_other_content(request, other.request));
      longest = std::max(longest, shared - scene_.layout.lookahead);
    }
  }
  return scene_.options.prefix_cache ? longest : 0;
}

}  // namespace sapwood::sim
