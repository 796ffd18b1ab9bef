// The device's side of speculation: all that it enqueues, and the memory that this works in. No
// function reads anything back, so each can be captured in a graph.
//
// In a pipeline, the last stage drafts and samples. It tells the others its nodes and its samples,
// from which each finds the same trees and paths.
#pragma once

#include "exec/runner.h"
#include "exec/speculation/drafter.h"
#include "exec/speculation/path_exchange.h"

namespace sapwood {

// A step's messages, as they lie on the device.
struct StepMessages {
  StepSizes sizes;
  Upload upload;
  Download download;
};

class SpeculationPasses final : public LayerObserver {
 public:
  // Becomes the observer of `resources`.
  SpeculationPasses(Backend& backend, Drafter drafter, const SpeculationOptions& options,
                    const Runner& runner, Adjuster& adjuster, StepResources& resources,
                    MemoryPlan& memory);

  // Once the resources have their planes.
  void start();

  const Drafter& drafter() const { return drafter_; }
  bool has_head() const { return drafter_.traits.is_head(); }
  const DraftedToken* trees() const { return round_.trees; }

  // A round is these in turn. `verify` samples too, unless the logits must be adjusted first.
  void draft(const StepMessages& step) const;
  void verify(const StepMessages& step);
  void sample_adjusted(const StepMessages& step) const;
  void settle(const StepMessages& step) const;

  // Brings the draft's cache up to date after any other step. With `only_caches`, a head is not
  // ready to draft for these rows until a later step has been followed in full.
  void follow(const StepMessages& step, bool only_caches) const;

  // Has a whole draft model cache rows that it has missed.
  void read(Batch batch) const;

  void observe(Step& step, int layer, Tensor rows) const override;

 private:
  int64_t lay_out(Arena arena);
  void allocate_activations(MemoryPlan& memory);
  template <class T>
  void upload(const std::vector<T>& values, T* target) const;

  Round round_of(const StepMessages& step) const;
  Batch pass_over(const Round& round, const BatchShape& shape) const;
  Batch tree_pass(const Round& round, int row_tokens) const;
  Batch draws_of(const Round& round, int count) const;
  TokenPlane token_plane() const;

  void share_nodes(const Round& round) const;
  void draft_with_model(const Round& round, Step& opening) const;
  void replay_and_grow(const Round& round, int level) const;
  Tensor gather_states(Tensor states, int tokens, int turn) const;
  void grow(const Round& round, int level, Step& step, Tensor hidden) const;
  void settle_drafter(const Round& round) const;
  void feed_drafter(const Batch& batch, Tensor states, bool only_caches) const;

  Backend& backend_;
  Drafter drafter_;
  RoundShape largest_;
  int longest_match_;
  const Runner& runner_;
  Adjuster& adjuster_;
  const StepResources& resources_;
  int page_shift_;

  Allocation memory_;
  Round round_;              // the pointers that no step sets
  SlotState spare_state_;    // takes the lengths and last tokens of passes that are only drafts
  int32_t* zero_ = nullptr;  // bindings, of those passes
  KeptRows kept_;
  TokenId* drawn_ = nullptr;
  Candidate* choices_ = nullptr;
  RowPlane* row_planes_ = nullptr;  // the target's, but for those in stripes
  int row_plane_count_ = 0;
  int32_t* columns_ = nullptr;  // as in WidenLogits
  Tensor own_logits_;           // of a draft with a vocabulary of its own

  // Of a head.
  Tensor notes_;
  Tensor states_;       // the target's, for each token of its last pass
  Tensor slot_states_;  // the head's own, after each slot's last token
  Tensor gathered_[2];  // passes take turns, since each gathers from the one before

  PathExchange striped_paths_;
  Allocation activations_;
  Allocation lasting_;  // of the target's ledger, and then of the draft's
  Ledger ledger_;       // of the last verification that was enqueued
};

}  // namespace sapwood
