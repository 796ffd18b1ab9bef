// Checkpoints whose weights come through a scheme.
#pragma once

#include <cstdint>
#include <memory>

#include "checkpoint/checkpoint.h"
#include "checkpoint/schemes/scheme.h"

namespace sapwood {

// With `quantizes`, a weight that is stored plain gets the format that the scheme announces.
std::unique_ptr<Checkpoint> read_with_scheme(std::unique_ptr<SafetensorsFiles> files,
                                             std::shared_ptr<const Scheme> scheme, bool quantizes);

std::unique_ptr<Checkpoint> draw_with_scheme(std::shared_ptr<const Scheme> scheme, uint64_t seed);

}  // namespace sapwood
