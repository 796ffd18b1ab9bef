// What a runner does because its steps run beside others: those of the other attention groups, or,
// with two-batch overlap, their own other half.
//
// Groups in which every row decodes pad their steps to one shape, so each can replay a graph. In
// any other step they tell each other their numbers of tokens.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "exec/courier.h"
#include "exec/memory_plan.h"
#include "exec/micro_batches.h"
#include "exec/packing.h"
#include "exec/runner.h"
#include "layers/joint_pass.h"
#include "layers/turns.h"

namespace sapwood {

class JointRunner {
 public:
  static bool is_needed(const Mesh& mesh) {
    return mesh.attention_groups > 1 || mesh.traffic.overlaps_two_batches;
  }

  // The references must outlive it.
  JointRunner(Backend& backend, const Runner& runner, StepResources& resources,
              const PackingLimits& limits, MemoryPlan& memory);

  // All ranks of the stage call these two for each step, before and after it is packed. They wait
  // for the other groups' hosts, and not for any device. `rows` are those that were packed.
  Pace agree(const Pace& own) const;
  void prepare(const PackedStep& packed, const BatchRow* rows);

  // For each micro-batch of a pipeline's step. None if the groups' steps have one shape.
  std::span<const JointPass> micro_passes() const { return micro_passes_; }

  // Whether the step runs in halves. If so, `forward` stands in for the model's, but comes before
  // the step of the whole batch begins.
  bool is_cut() const { return is_cut_; }
  Tensor forward(const Batch& whole);
  // The same for a round's pass through the target, which is cut between two of its rows.
  bool can_cut_round(const BatchShape& shape) const;
  Tensor verify(const Batch& whole, const SpeculationOp& op, Ledger& ledger);

 private:
  // The memory of a batch's derived arrays.
  struct Derived {
    TokenId* tokens = nullptr;
    int32_t* positions = nullptr;
    int32_t* token_slots = nullptr;
    int32_t* row_lengths = nullptr;
  };

  struct Half {
    MicroBatch part{};  // with no tokens, it runs a padding row
    JointPass pass;
    Arena arena;
    Derived derived;
  };

  int64_t lay_out(Arena arena);
  void cut(std::span<const BatchRow> rows);
  void count_tokens(const PackedStep& packed);
  void count_micro_tokens(std::span<const MicroBatch> parts);
  Batch batch_of(const Batch& whole, const Half& half, const BatchRow* rows) const;
  Tensor overlap(const Batch& whole, const std::array<const BatchRow*, 2>& rows,
                 Ledger* ledger = nullptr);

  Backend& backend_;
  const Runner& runner_;
  StepResources& resources_;
  const PackingLimits& limits_;
  JointPass whole_;
  std::vector<JointPass> micro_passes_;
  std::array<Half, 2> halves_;
  bool is_cut_ = false;

  // Only with two-batch overlap.
  std::optional<Turns> turns_;
  std::optional<Courier> courier_;  // of the padding row, and then the rows of both halves
  Allocation memory_;
  int32_t* lengths_ = nullptr;         // [slots] a copy for the halves to advance
  BatchRow* detached_rows_ = nullptr;  // of a round's second half
  TokenId* padding_token_ = nullptr;
  Tensor hidden_;  // float32 [step_tokens, width]
};

}  // namespace sapwood
