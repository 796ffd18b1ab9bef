// Changes the weights and the memory of all replicas at once.
#pragma once

#include <memory>
#include <span>

#include "engine/engine.h"
#include "engine/weights/live_weights.h"

namespace sapwood {

// Null if theirs cannot be changed.
std::unique_ptr<LiveWeights> join_weights(std::span<const std::unique_ptr<Engine>> replicas);

}  // namespace sapwood
