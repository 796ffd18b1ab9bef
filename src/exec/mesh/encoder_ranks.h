// The tensor ranks of an encoder as one executor. All run every step, and end with the same states.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "exec/encoder_executor.h"
#include "exec/mesh/seat.h"

namespace sapwood {

// What all ranks are loaded from.
struct EncoderRecipe {
  BackendFactory make_backend;
  const Checkpoint& checkpoint;
  const EncoderFactory& build;
  const std::vector<Pooling>& poolings;
  const ExecutorOptions& options;
};

// As EncoderExecutor::load. The calling thread becomes that of the first rank.
std::unique_ptr<EncoderExecutor> load_encoder_ranks(std::span<const Seat> seats,
                                                    const EncoderRecipe& recipe);

}  // namespace sapwood
