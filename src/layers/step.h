// One pass through a model, as its layers see it: the batch, memory for activations, the cache, and
// the only way to run an op.
//
// A step whose arena only measures is a dry run. It skips every op, so the code that uses the
// memory is also the code that sizes it.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "layers/arena.h"
#include "layers/assembly.h"
#include "ops/batch.h"
#include "ops/device_cache.h"
#include "ops/low_rank.h"
#include "ops/step_ops.h"

namespace sapwood {

class Step;
class StepImages;
struct JointPass;

// Sees the residual stream of the served model before each layer, and at last as layer `layers`.
class LayerObserver {
 public:
  virtual void observe(Step& step, int layer, Tensor rows) const = 0;

 protected:
  ~LayerObserver() = default;
};

// What a tentative step leaves undone until it is known which of its tokens stay.
struct Ledger {
  using Commit = std::function<void(const Batch& kept)>;  // takes the rows, cut to those tokens

  Arena arena;
  std::vector<Commit> commits{};
};

// What is the same in every step.
struct StepResources {
  const Assembly& assembly;
  const StepOps& ops;
  DType activation_dtype = DType::kF32;
  std::vector<PlaneView> planes;  // by ClaimId; a dry run needs none
  mutable Arrivals arrivals{};    // by ClaimId
  const LayerObserver* observer = nullptr;
  const StepImages* images = nullptr;
  const LowRankOp* low_rank = nullptr;  // null unless adapters are served
  AdapterBank adapters{};               // of the step that is being enqueued
  const JointPass* joint = nullptr;     // of the same step, if its groups differ in shape
  Comm* counter = nullptr;              // if set, takes the traffic of dry runs
};

class Step {
 public:
  // Enqueues what comes before any layer: the batch's derived arrays and the rotary angles. A
  // batch that is only a part of a step begins at that step's `first_token`.
  Step(const StepResources& resources, const Batch& batch, Arena& arena, Ledger* ledger = nullptr,
       int first_token = 0);

  const Batch& batch() const { return batch_; }
  Arena& arena() { return arena_; }

  // [tokens, columns], in the type that the back end prefers between ops.
  Tensor activations(int columns);
  Tensor floats(int columns);
  // For rows that are not the step's own tokens.
  Tensor activations(int rows, int columns);

  // A tensor that has a row for each token of a whole step, from this pass's first token on.
  Tensor own_rows(Tensor whole) const;

  Tensor angles(RotaryId rotary) const { return angles_[rotary.value]; }
  // Ops that are enqueued after this find the step's restored pages in the plane.
  PlaneView plane(ClaimId claim) const;

  template <class BoundOp, class... Arguments>
  void run(const BoundOp& op, const Arguments&... arguments) const {
    if (!is_dry_run()) {
      op.run(arguments...);
    }
  }

  bool has_adapters() const { return static_cast<bool>(resources_.adapters); }
  // Adds the adapters' terms to what a product has written.
  void adapt(const LowRankOperands& operands) const;
  // Which of the step's tokens the head's rows are, in the back end's memory. Null: all, in order.
  const int32_t* head_tokens() const { return head_tokens_; }
  void set_head_tokens(const int32_t* tokens) { head_tokens_ = tokens; }

  const Mesh& mesh() const { return resources_.assembly.mesh; }
  // Null unless the pass runs beside those of other attention groups, or is one of two halves.
  const JointPass* joint() const { return joint_; }
  void join(const JointPass& joint) { joint_ = &joint; }
  // For a half that goes on with its layers after the other has run some of its own.
  void resume() const;
  // Null in a dry run that counts no traffic, which skips the three calls below too.
  Comm* comm(Team team) const;
  void all_reduce(Team team, Tensor partial, Tensor output, bool accumulate) const;
  void all_gather(Team team, Tensor whole, int unit) const;
  void exchange(Team team, std::span<const Tensor> sent, std::span<const Tensor> received) const;

  // Whether several ranks work on this batch. If not, there is nothing to reduce or gather.
  bool is_divided() const { return mesh().attention_ranks() > 1; }
  // Among those ranks.
  void all_reduce(Tensor partial, Tensor output, bool accumulate) const;
  void all_gather(Tensor whole, int unit) const;

  void soft_cap(Tensor logits, float cap) const;
  // From float32, to that or the activation type.
  void copy(Tensor input, Tensor output) const;
  void show(int layer, Tensor rows);
  // See StepImages::insert.
  void insert_images(int layers_done, Tensor stream) const;

  // Both matter only in a step with a ledger. What `compute` allocates lasts until the commits.
  Tensor lasting(const std::function<Tensor()>& compute);
  void defer(const Ledger::Commit& commit);

  bool is_dry_run() const { return arena_.only_measures(); }

 private:
  const StepResources& resources_;
  const Batch& batch_;
  Arena& arena_;
  Ledger* ledger_;
  int first_token_;
  const JointPass* joint_ = resources_.joint;
  const int32_t* head_tokens_ = nullptr;
  std::vector<Tensor> angles_;  // by RotaryId
};

}  // namespace sapwood
