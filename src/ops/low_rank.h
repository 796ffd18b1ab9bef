// The terms that LoRA adapters add to products: output += scale * up * (down * input), where each
// token has its own adapter, or none. Which that is lies in the back end's memory, so one graph
// serves any mix of them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ops/batch.h"
#include "ops/linear.h"

namespace sapwood {

// Where an adapter's image keeps its term for one projection. An image begins with one of these for
// each projection of the model. Factors are of the activation type, and padded with zeros.
struct LowRankTerm {
  static constexpr int kRankStep = 16;
  static constexpr int kOutputStep = 32;

  int64_t down_offset = 0;  // in bytes, to [rank, inputs]
  int64_t up_offset = 0;    // to [outputs rounded up to kOutputStep, rank]
  int32_t rank = 0;         // a multiple of kRankStep; 0: the adapter leaves the projection alone
  float scale = 0;
};

// The adapters that are on the device.
struct AdapterBank {
  static constexpr int kMaxAdapters = 1023;
  static constexpr int32_t kNone = -1;

  const std::byte* images = nullptr;  // null if no token of the step has an adapter
  int64_t image_bytes = 0;
  const int32_t* slot_adapters = nullptr;  // [slots]

  constexpr explicit operator bool() const { return images != nullptr; }
};

// One product of the model, whose parts are projections of the same input.
struct LowRankSite {
  static constexpr int kMaxParts = 8;

  int first_term = 0;
  int inputs = 0;
  int parts = 0;
  int starts[kMaxParts + 1] = {};  // the first column of each part, then the end of the last
  Gate gate = Gate::kNone;

  constexpr int outputs(int part) const { return starts[part + 1] - starts[part]; }
};

struct LowRankSpec {
  std::vector<LowRankSite> sites;
  int max_rank = 0;  // a multiple of kRankStep
  int adapters = 0;  // in the bank
};

// A term enters before the gate, so a site with a gate has it applied here and not by its product.
struct LowRankArguments {
  const Batch& batch;
  AdapterBank bank;
  LowRankSite site;
  Tensor input;  // [tokens, inputs] of the activation type
  Tensor sums;   // what the product wrote: float32, or of the activation type as a gate needs
  Tensor gated;  // with a gate, gets the result, and `sums` is then left in any state
};

class LowRankOp : public Op {
 public:
  // Comes once in each step that has a bank, after StepOps::begin.
  virtual void begin(const Batch& /*batch*/, const AdapterBank& /*bank*/) const {}

  virtual void run(const LowRankArguments& arguments) const = 0;
};

}  // namespace sapwood
