// Some ranks of this process as one executor. Each is an ordinary executor with its part of the
// model, and runs the same plan, so a page id names a page in the pool of every rank. All get the
// same logits and draw the same tokens.
#pragma once

#include <memory>
#include <span>

#include "exec/executor.h"
#include "exec/mesh/seat.h"

namespace sapwood {

// What all ranks are loaded from.
struct RankRecipe {
  BackendFactory make_backend;
  const Checkpoint& checkpoint;
  const ModelFactory& build;
  const ExecutorOptions& options;
  bool with_cache = true;  // if not, as Executor::load_without_cache
};

// What every one of some ranks can hold. With uneven parts of the weights, they differ.
struct CommonRoom {
  static CommonRoom of(const Executor& executor);

  // Returns whether both had the same pages.
  bool narrow_to(const CommonRoom& other);

  StepLimits limits;
  int64_t cache_tokens = 0;
  int64_t weight_bytes = 0;  // of the rank that has most
};

// Gives all ranks of an executor the pools of the one with the least room, so that they pad their
// steps alike, and with the same spare page.
void level_caches(Executor& ranks);

// As Executor::load, which is all that it does for a single rank.
std::unique_ptr<Executor> load_ranks(std::span<const Seat> seats, const RankRecipe& recipe);

}  // namespace sapwood
