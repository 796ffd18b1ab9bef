// The device's side of a step: all that is enqueued between its upload and its download, and the
// memory that this works in.
#pragma once

#include <functional>
#include <map>

#include "exec/memory_plan.h"
#include "exec/messages.h"
#include "layers/model.h"
#include "layers/step.h"

namespace sapwood {

struct RunnerLimits {
  int slots = 0;  // the spare one included
  int table_pages = 0;
  int step_rows = 0;
  int step_tokens = 0;
  int logit_rows = 0;
};

class Runner {
 public:
  // `resources` needs its planes only by the first step.
  Runner(Backend& backend, const Model& model, const StepResources& resources,
         const RunnerLimits& limits, MemoryPlan& memory);

  // Each takes the step's messages as they lie on the device.
  void run(const StepSizes& sizes, const Upload& upload, const Download& download);
  // As `run`, for a step that fits a graph. The graph is captured when its shape first occurs.
  void replay(const StepSizes& sizes, const Upload& upload, const Download& download);
  // Applies the bindings, and leaves the model out.
  void bind_pages(const StepSizes& sizes, const Upload& upload) const;

 private:
  Batch lay_out_state(Arena& arena) const;
  void allocate_activations(MemoryPlan& memory);
  Batch batch_for(const BatchShape& shape, const Upload& upload) const;

  // Returns what the model's `forward` did.
  Tensor forward_and_sample(Step& step, TokenId* tokens) const;
  Tensor gather(Tensor hidden, const int32_t* rows, int count) const;
  Tensor head(Step& step, Tensor hidden) const;
  void score_samples(const StepSizes& sizes, const Download& download) const;

  Backend& backend_;
  const Model& model_;
  const StepResources& resources_;
  RunnerLimits limits_;

  Allocation state_;
  Batch resident_;  // the pointers that no upload sets
  Allocation activations_;
  Allocation head_memory_;
  Tensor gathered_;  // float32 [logit_rows, width]
  Tensor logits_;    // float32 [logit_rows, vocabulary]
  std::map<BatchShape, std::function<void()>> graphs_;
};

}  // namespace sapwood
