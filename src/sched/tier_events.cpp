// The scheduler's events that concern the host and storage tiers, and peers.
#include <algorithm>

#include "base/arithmetic.h"
#include "base/check.h"
#include "sched/scheduler.h"

namespace sapwood {

void Scheduler::set_storage(const std::optional<StoragePolicy>& policy) {
  cache_.host().set_storage(policy.has_value());
  prefetcher_.set_policy(policy);
}

void Scheduler::announce(RequestId id, Handoff handoff) {
  SAPWOOD_CHECK(cache_.host().exists());
  announced_[id] = handoff;
  if (handoff == Handoff::kDecode) {
    prefetcher_.expect_peers();
  }
}

// The most prompt tokens of a step. Its pages travel to decode servers while the next one runs, so
// the prompts for them are spread over a few steps, each still large enough to keep a GPU busy.
int Scheduler::prompt_pace() const {
  constexpr int kSteps = 4;
  constexpr int kUnitTokens = 1024;
  if (offered_tokens_ == 0 || !options_.chunked_prefill) {
    return limits_.step_tokens;
  }
  const int64_t share = round_up(ceil_div(offered_tokens_, kSteps), kUnitTokens);
  return static_cast<int>(std::min<int64_t>(share, limits_.step_tokens));
}

void Scheduler::finish_transfer(const TransferResult& result) {
  const std::optional<Transfer> finished = cache_.host().finish(result);
  if (!finished) {
    return;
  }
  const Transfer& transfer = *finished;
  if (const auto receiver = sequences_.find(transfer.request);
      transfer.kind == Transfer::Kind::kReceive && receiver != sequences_.end()) {
    receiver->second.prefetch.stage = Prefetch::Stage::kAnswered;
  }
  if (transfer.kind != Transfer::Kind::kLookup) {
    return;
  }
  const auto asker = sequences_.find(prefetcher_.take_asker(transfer.id));
  // One that has been admitted meanwhile has computed what it asked for.
  if (asker != sequences_.end() && asker->second.prefetch.stage == Prefetch::Stage::kLookingUp) {
    prefetcher_.on_answer(asker->second, transfer, result.succeeded);
  }
}

}  // namespace sapwood
