// Several engines behind one queue, each with its own scheduler and cache. They are the replicas of
// the model, or the attention groups of each.
#pragma once

#include <functional>
#include <memory>

#include "engine/engine.h"

namespace sapwood {

class Lockstep;

// `lockstep` is that of the engine's replica, or null if the replica has no other engine.
using EngineFactory =
    std::function<std::unique_ptr<Engine>(int index, std::shared_ptr<Lockstep> lockstep)>;

// Calls `start` for all engines at the same time, and throws what it throws. A single engine is
// returned as it is.
std::unique_ptr<Engine> start_replicas(const EngineOptions& options, const EngineFactory& start);

}  // namespace sapwood
