// What a runner does because its steps run beside others: those of the other attention groups, or,
// with two-batch overlap, their own other half. It works on host memory.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "exec/memory_plan.h"
#include "exec/micro_batches.h"
#include "exec/packing.h"
#include "layers/joint_pass.h"
#include "layers/model.h"
#include "layers/step.h"
#include "layers/turns.h"

namespace sapwood {

// Cuts between two rows if the smaller half then has at least `least_share` of the tokens, and else
// in the middle. The second half is empty if there is nothing to cut. See `cut_batch`.
std::array<MicroBatch, 2> halve_batch(std::span<const BatchRow> rows, double least_share,
                                      BatchRow* pieces);

class JointRunner {
 public:
  static bool is_needed(const Mesh& mesh) {
    return mesh.attention_groups > 1 || mesh.traffic.overlaps_two_batches;
  }

  // `activation_bytes` is what one pass needs, and `width` that of its result.
  JointRunner(const Model& model, const StepResources& resources, const PackingLimits& limits,
              int64_t activation_bytes, int width, MemoryPlan& memory);

  // Stands in for the model's `forward`. All ranks of the stage call it for each step.
  Tensor forward(Step& step);

 private:
  // The memory of a batch's derived arrays.
  struct Derived {
    TokenId* tokens = nullptr;
    int32_t* positions = nullptr;
    int32_t* token_slots = nullptr;
    int32_t* row_lengths = nullptr;
  };

  void exchange_counts(Step& step, const std::array<MicroBatch, 2>& halves);
  Batch batch_of(const Batch& whole, const MicroBatch& half, const Derived& derived);
  Tensor overlap(Step& step, const std::array<MicroBatch, 2>& halves);

  const Model& model_;
  const StepResources& resources_;
  const PackingLimits& limits_;
  std::array<JointPass, 2> passes_;

  // Only with two-batch overlap.
  std::optional<Turns> turns_;
  Allocation memory_;
  Arena second_arena_;
  std::array<Derived, 2> derived_;
  BatchRow* pieces_ = nullptr;
  BatchRow padding_;
  Tensor hidden_;  // float32 [step_tokens, width]
};

}  // namespace sapwood
