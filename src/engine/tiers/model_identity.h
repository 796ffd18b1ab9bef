// What decides the values that a model caches. Any option that changes them must be named here, or
// stored pages would be shared across it.
#pragma once

#include <vector>

#include "checkpoint/checkpoint.h"
#include "engine/setup/assembly.h"
#include "tiers/fingerprint.h"

namespace sapwood {

// Lacks the layout, which only loading tells. If a store will need it, the hashing of the weights
// begins now, and shares its reads with loading. A null checkpoint is left out.
Fingerprint identify_model(const EngineOptions& options, const ModelFiles& files,
                           const Setup& setup, const std::vector<const Checkpoint*>& checkpoints);

}  // namespace sapwood
