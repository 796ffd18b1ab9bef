// The reference ops of hybrid models, and the parts of them that the CPU back end shares.
#pragma once

#include <memory>

#include "ops/output_gate.h"
#include "ops/recurrence.h"
#include "ops/row_tree.h"
#include "ops/streams.h"

namespace sapwood::ref {

// One row of a batch, with its page. A tail is float32 [kTaps - 1, channels].
class RecurrentRow {
 public:
  RecurrentRow(const RecurrenceArguments& arguments, int index);

  int first_token() const { return row_.first_token; }
  const RowTree& tree() const { return tree_; }
  bool is_fresh() const { return arguments_.batch.positions[row_.first_token] == 0; }
  bool is_tentative() const { return arguments_.batch.shape.tentative; }
  float* state() const { return page(arguments_.states); }

  // What a tap of the convolution reads for the token at this offset from the first.
  const float* tapped(int offset, int tap) const;
  void clear_fresh_tail() const;
  void advance_tail() const;

 private:
  float* page(PlaneView plane) const;
  float* input(int offset) const;  // the tail has those before the first token

  const RecurrenceArguments& arguments_;
  BatchRow row_;
  RowTree tree_;
};

Plane tail_plane(const RecurrenceSpec& spec);

// Both take a step with its bias.
double elapsed_time(const RecurrenceSpec& spec, double step);
double decay(const RecurrenceSpec& spec, int head, double step);
double sigmoid(double x);

void weigh_streams(const StreamWeightsSpec& spec, const float* logits, float* reading,
                   float* writing);

std::unique_ptr<RecurrenceOp> make_recurrence(const RecurrenceSpec& spec);
std::unique_ptr<OutputGateOp> make_output_gate(const OutputGateSpec& spec);
std::unique_ptr<StreamWeightsOp> make_stream_weights(const StreamWeightsSpec& spec);
std::unique_ptr<StreamMixOp> make_stream_mix(int width);

}  // namespace sapwood::ref
