// Turns a user's choices into a draft model and the shape of its rounds.
#pragma once

#include <optional>

#include "engine/setup/options.h"
#include "exec/speculation/options.h"
#include "models/registry.h"

namespace sapwood {

// Nothing if no algorithm is chosen. Fetches no weights, and gives the draft dummy ones. Throws a
// StartupError.
std::optional<SpeculationOptions> choose_speculation(const EngineOptions& options,
                                                     const ModelDescription& target);

// Fetches the draft's real weights, if it has any of its own, and returns them or null. Throws a
// StartupError.
const Checkpoint* open_draft_weights(const EngineOptions& options,
                                     std::optional<SpeculationOptions>& speculation);

}  // namespace sapwood
