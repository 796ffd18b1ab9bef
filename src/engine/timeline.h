// What the engine's thread shows in a profile: its requests, steps, transfers and load.
#pragma once

#include "base/trace.h"
#include "engine/requests/generation.h"
#include "step/transfer.h"

namespace sapwood {
class Scheduler;
}

namespace sapwood::timeline {

void submitted(const Request& request);
void encoding(RequestId id);
void delivered(RequestId id, const Chunk& chunk);

void launched(const StepPlan& plan);
void completed(const StepResult& result, const Scheduler& scheduler);

void started(const Transfer& transfer);
void finished(const TransferResult& result);

}  // namespace sapwood::timeline
