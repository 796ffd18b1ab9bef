// Some ranks of this process as one executor. Each is an ordinary executor with its part of the
// model, and runs the same plan, so a page id names a page in the pool of every rank. All get the
// same logits and draw the same tokens.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "exec/executor.h"

namespace sapwood {

class NumaNode;

using BackendFactory = std::function<std::unique_ptr<Backend>(const BackendOptions&)>;

// What all ranks are loaded from.
struct RankRecipe {
  BackendFactory make_backend;
  const Checkpoint& checkpoint;
  const ModelFactory& build;
  const ExecutorOptions& options;
  bool with_cache = true;  // if not, as Executor::load_without_cache
};

// What sets one apart.
struct Seat {
  Mesh mesh;
  Comm* comm = nullptr;
  const NumaNode* numa_node = nullptr;
};

// What every one of some ranks can hold. With uneven parts of the weights, they differ.
struct CommonRoom {
  static CommonRoom of(const Executor& executor);

  // Throws a StartupError if ranks that pad their steps would do so differently.
  void narrow_to(const CommonRoom& other, bool pads_steps);

  StepLimits limits;
  int64_t cache_tokens = 0;
  int64_t weight_bytes = 0;  // of the rank that has most
};

// As Executor::load, which is all that it does for a single rank. Several must be on the CPU.
std::unique_ptr<Executor> load_ranks(std::span<const Seat> seats, const RankRecipe& recipe);

}  // namespace sapwood
