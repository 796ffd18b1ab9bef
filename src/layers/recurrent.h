// The recurrent sublayers: Mamba-2, Qwen's gated delta net and Kimi's delta attention. They differ
// in their rule and in how they store their weights, and otherwise run alike.
#pragma once

#include <memory>
#include <optional>

#include "layers/linear.h"

namespace sapwood {

struct RecurrentSettings {
  int width = 0;
  RecurrenceSpec spec;  // but for its weights
  int taps = 0;         // of the convolution, at most RecurrenceSpec::kTaps
  float epsilon = 0;    // of the norm on the output
  bool filter_bias = false;
  bool projection_bias = false;
  bool grouped_by_key_head = false;  // Qwen3-Next stores its projections so
};

class Recurrent {
 public:
  Recurrent(const Builder& builder, const RecurrentSettings& settings);

  PendingProduct operator()(Step& step, const Normed& input) const;

 private:
  struct Storage;

  Recurrent(const Builder& builder, const RecurrentSettings& settings, const Storage& storage);

  RecurrenceSpec spec_;
  Linear in_proj_;  // to queries, keys, values, gates, steps and strengths
  // With a decay for each channel, gates and steps come through a rank of `key_size`.
  std::optional<Linear> gate_proj_;
  std::optional<Linear> step_proj_;
  std::unique_ptr<RecurrenceOp> op_;
  std::unique_ptr<OutputGateOp> gate_;
  Linear out_proj_;
  int group_;
  ClaimId tails_;
  ClaimId states_;
};

}  // namespace sapwood
