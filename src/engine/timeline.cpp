#include "engine/timeline.h"

#include <algorithm>

#include "base/check.h"
#include "sched/scheduler.h"

namespace sapwood::timeline {
namespace {

trace::Task task_of(RequestId id) {
  return {"request", id.value};
}

trace::Task task_of(StepId id) {
  return {"step", id.value};
}

trace::Task task_of(TransferId id) {
  return {"transfer", id.value};
}

const char* name_of(Transfer::Kind kind) {
  using enum Transfer::Kind;
  switch (kind) {
    case kBackup:
      return "device to host";
    case kStore:
      return "host to store";
    case kLookup:
      return "lookup in store";
    case kLoad:
      return "store to host";
    case kOffer:
      return "host to peer";
    case kReceive:
      return "peer to host";
  }
  SAPWOOD_UNREACHABLE();
}

}  // namespace

void submitted(const Request& request) {
  const trace::Task task = task_of(request.id);
  task.begin({{{"id", request.id.value}, {"prompt_tokens", std::ssize(request.prompt)}}});
  task.enter("queued");
}

void encoding(RequestId id) {
  task_of(id).enter("encode");
}

void delivered(RequestId id, const Chunk& chunk) {
  if (chunk.finish) {
    task_of(id).end({{{"cached_tokens", chunk.cached_tokens},
                      {"retractions", chunk.retractions},
                      {"aborted", chunk.finish->reason == FinishReason::kAbort}}});
  }
}

void launched(const StepPlan& plan) {
  if (!trace::is_on()) {
    return;
  }
  int64_t decoding_rows = 0;
  for (const StepRow& row : plan.rows) {
    decoding_rows += row.token_count == 0;
    task_of(row.request).enter(row.token_count == 0 ? "decode" : "prefill");
  }
  const int64_t prefill_rows = std::ssize(plan.rows) - decoding_rows;
  const trace::Task task = task_of(plan.id);
  task.begin({{{"prefill_rows", prefill_rows},
               {"prefill_tokens", std::ssize(plan.tokens)},
               {"decoding_rows", decoding_rows},
               {"restored_pages", std::ssize(plan.restores)}}});
  task.enter(prefill_rows == 0    ? "decode step"
             : decoding_rows == 0 ? "prefill step"
                                  : "mixed step");
}

void completed(const StepResult& result, const Scheduler& scheduler) {
  if (!trace::is_on()) {
    return;
  }
  task_of(result.id).end(
      {{{"id", result.id.value}, {"sampled_tokens", std::ssize(result.tokens)}}});
  const SchedulerLoad load = scheduler.load();
  trace::plot("load", {{{"running_requests", load.running_requests},
                        {"waiting_requests", load.waiting_requests},
                        {"used_tokens", load.used_tokens},
                        {"cached_tokens", load.cached_tokens}}});
  trace::count_step();
}

void started(const Transfer& transfer) {
  const trace::Task task = task_of(transfer.id);
  task.begin({{{"pages", std::ssize(transfer.pages)}}});
  task.enter(name_of(transfer.kind));
}

void finished(const TransferResult& result) {
  if (trace::is_on()) {
    task_of(result.id).end({{{"succeeded_pages", std::ranges::count(result.succeeded, true)}}});
  }
}

}  // namespace sapwood::timeline
