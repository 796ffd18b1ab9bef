// The device's side of a step: all that is enqueued between its upload and its download, and the
// memory that this works in.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "exec/adjuster.h"
#include "exec/memory_plan.h"
#include "exec/messages.h"
#include "exec/stage.h"
#include "layers/model.h"
#include "layers/step.h"

namespace sapwood {

class JointRunner;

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

  // For a rank whose steps run beside others.
  void join_others(JointRunner& joint) { joint_ = &joint; }
  // From dry runs of decoding, alone and in a full batch, and of a full step of one prompt.
  std::vector<StepTraffic> count_traffic() const;

  int state_width() const { return gathered_.columns; }

  // Each takes the step's messages as they lie on the device. `run` or `replay` goes as far as the
  // logits, and samples too unless they must be adjusted first. `finish` does the rest.
  void run(const StepSizes& sizes, const Upload& upload, const Download& download) const;
  // As `run`, for a step that fits a graph. The graph is captured when its shape first occurs.
  void replay(const StepSizes& sizes, const Upload& upload, const Download& download);
  void finish(const StepSizes& sizes, const Upload& upload, const Download& download,
              Adjuster& adjuster) const;
  void forget_graphs() { graphs_.clear(); }  // which hold the addresses of the cache
  // Applies the bindings, and leaves the model out.
  void bind_pages(const StepSizes& sizes, const Upload& upload) const;

  // The parts that speculation builds its own passes from.
  const Model& model() const { return model_; }
  JointRunner* joint() const { return joint_; }   // null unless steps run beside others
  const Stage& stage() const { return *stage_; }  // only in a pipeline
  const RunnerLimits& limits() const { return limits_; }
  bool has_head() const;
  Arena activations() const { return activations_.arena(); }
  int64_t activation_bytes() const { return activations_.bytes; }
  Tensor logits(int rows) const { return logits_.row_range(0, rows); }
  Batch batch_for(const BatchShape& shape, const Upload& upload) const;
  // `tokens` is as in Step::head_tokens.
  Tensor head(Step& step, Tensor hidden, const int32_t* tokens = nullptr) const;
  // The end of `finish`: scores the samples, and gives the result to any earlier stages.
  void conclude(const StepSizes& sizes, const Upload& upload, const Download& download) const;

 private:
  Batch lay_out_state(Arena& arena) const;
  void allocate_activations(MemoryPlan& memory);
  StepTraffic count_traffic(int rows, int tokens) const;

  void score_prompts(Step& step, Tensor hidden, const StepSizes& sizes, const Upload& upload,
                     const Download& download) const;
  Tensor gather(Tensor hidden, const int32_t* rows, int count) const;
  void score_watched(Tensor logits, const Candidate* scores, int first_score,
                     const StepSizes& sizes, const Upload& upload, const Download& download) const;

  Backend& backend_;
  const Model& model_;
  const StepResources& resources_;
  RunnerLimits limits_;

  Allocation state_;
  Batch resident_;  // the pointers that no upload sets
  Allocation activations_;
  Allocation head_memory_;
  Tensor gathered_;             // float32 [logit_rows, width]
  Tensor logits_;               // float32 [logit_rows, vocabulary]
  std::optional<Stage> stage_;  // only in a pipeline
  JointRunner* joint_ = nullptr;
  // By shape, state width, whether sampling is left out, and whether there are adapters.
  std::map<std::tuple<BatchShape, int, bool, bool>, std::function<void()>> graphs_;
};

}  // namespace sapwood
