// Lets one device stand in for all the ranks that each cache a stripe.
#pragma once

#include "ops/device.h"

namespace sapwood {

// The results of every stripe's attention, rank by rank. A lone rank's need no merge.
class StripeResults {
 public:
  StripeResults(Device& device, int ranks, int tokens, int heads, int head_size)
      : device_(device),
        tokens_(tokens),
        outputs_(
            device.blank_tensor(device->activation_dtype(), ranks * tokens, heads * head_size)),
        log_totals_(device.blank_tensor(DType::kF32, ranks * tokens, heads)) {}

  Tensor output(int rank) const { return outputs_.row_range(rank * tokens_, tokens_); }
  Tensor log_totals(int rank) const { return log_totals_.row_range(rank * tokens_, tokens_); }

  Floats merged() const {
    if (outputs_.rows == tokens_) {
      return device_.read_tensor(outputs_);
    }
    const Tensor whole = device_.blank_tensor(outputs_.dtype, tokens_, outputs_.columns);
    device_->bind_merge()->run(outputs_, log_totals_, whole);
    return device_.read_tensor(whole);
  }

 private:
  Device& device_;
  int tokens_;
  Tensor outputs_;
  Tensor log_totals_;
};

// Runs a case with stripes on one rank, whose results theirs must equal.
template <auto kRun, class Case>
auto on_one_rank(Case test, const Target& target) {
  test.stripes = 1;
  return kRun(test, target);
}

}  // namespace sapwood
