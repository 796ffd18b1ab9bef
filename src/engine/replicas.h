// Several engines behind one queue, each with its own copy of the model, scheduler and cache.
#pragma once

#include <functional>
#include <memory>

#include "engine/engine.h"

namespace sapwood {

// Calls `start` for all replicas at the same time, and throws what it throws. A single replica is
// returned as it is.
std::unique_ptr<Engine> start_replicas(
    const EngineOptions& options, const std::function<std::unique_ptr<Engine>(int replica)>& start);

}  // namespace sapwood
