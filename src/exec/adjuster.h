// Samples the steps in which some row has penalties, biases or a mask. Other steps never come here.
//
// Logprobs are read from the model's own logits, so the adjusted ones are a copy, made and drawn
// from a few rows at a time. Each slot's tallies stay on the device from one step to the next.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "exec/memory_plan.h"
#include "exec/packing.h"
#include "ops/backend.h"

namespace sapwood {

class Adjuster {
 public:
  Adjuster(Backend& backend, const StepOps& ops, const PackingLimits& limits, MemoryPlan& memory);

  // Stages all of a step but its masks, and queues the tallies that start afresh.
  void prepare(const StepPlan& plan, const PackedStep& packed);

  // To be filled before `sample`: a mask for each sample of a masked row, in the plan's order.
  std::span<uint32_t> masks() const;

  // The lineages, of a round, are as in Adjustments. A round counts its own tokens afterwards.
  void sample(Batch batch, Tensor logits, TokenId* tokens, const TokenId* lineages = nullptr,
              int lineage_tokens = 0);
  Tally* tallies() const { return tallies_; }
  int tally_stride() const { return tally_stride_; }

 private:
  struct Counts {
    int rows = 0;
    int biases = 0;
    int masks = 0;
  };

  // One upload, laid out by the same code in staging memory and on the device.
  struct Message {
    AdjustedRow* rows;
    TokenBias* biases;
    uint32_t* masks;
    int64_t bytes;
  };

  // Host memory for one step in flight, allocated when it is first needed.
  struct Staging {
    Allocation message;
    Buffer tallies;
  };

  Message lay_out(Arena arena, const Counts& counts) const;
  void take_staging();
  void stage_rows(const StepPlan& plan, const PackedStep& packed);
  void restart_tallies(const StepPlan& plan);
  void check(TokenId token) const;

  Backend& backend_;
  const StepOps& ops_;
  int vocabulary_;
  int mask_words_;
  int tally_stride_;

  Allocation memory_;
  Tally* tallies_ = nullptr;  // [slots, tally_stride]
  Tensor adjusted_;           // float32 [the rows of a turn, vocabulary]
  Allocation message_;
  std::unique_ptr<Fence> fence_;

  std::array<Staging, Executor::kMaxStepsInFlight> stagings_;  // the current step's comes first
  Counts counts_;
  std::vector<bool> turn_is_adjusted_;
};

}  // namespace sapwood
