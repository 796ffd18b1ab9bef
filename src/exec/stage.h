// What a runner does because it is one of several stages of a pipeline.
//
// A step goes through the layers in micro-batches, so a stage works on one while the next stage has
// the one before. The last stage collects them, runs the head once, and tells the others the
// result.
#pragma once

#include <span>

#include "exec/memory_plan.h"
#include "exec/messages.h"
#include "layers/joint_pass.h"
#include "layers/model.h"
#include "layers/step.h"

namespace sapwood {

class SpeculationOp;

class Stage {
 public:
  // `largest` has the slots' state and the shape of the largest step.
  Stage(Backend& backend, const Model& model, const StepResources& resources, const Batch& largest,
        int width, MemoryPlan& memory);

  // Stands in for the model's `forward`, but comes before the step of the whole batch begins. Only
  // the last stage gets any rows. There is a joint pass for each micro-batch, or none.
  Tensor forward(const Batch& whole, const StepSizes& sizes, const Upload& upload,
                 Arena activations, std::span<const JointPass> joint_passes) const;
  // The same for a round's pass through the target.
  Tensor verify(const Batch& whole, const StepSizes& sizes, const Upload& upload, Arena activations,
                const SpeculationOp& op, Ledger& ledger) const;

  // Gives every stage the download of the last, and the first the tokens that it is to feed next.
  void share_result(const StepSizes& sizes, const Download& download) const;

 private:
  void run(const Batch& batch, int first_token, Arena arena, const JointPass* joint,
           Ledger* ledger) const;
  Tensor collected(const Batch& whole) const;

  Backend& backend_;
  const Model& model_;
  const StepResources& resources_;
  SlotState state_;

  Allocation memory_;
  int32_t* lengths_ = nullptr;  // [slots] a copy for the micro-batches to advance
  Tensor hidden_;               // float32 [step_tokens, width] on the last stage
};

}  // namespace sapwood
