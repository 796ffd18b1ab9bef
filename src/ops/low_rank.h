// The terms that LoRA adapters add to products: output += scale * up * (down * input), where each
// token has its own adapter, or none. Which that is lies in the back end's memory, so one graph
// serves any mix of them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ops/batch.h"
#include "ops/linear.h"
#include "ops/moe.h"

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

// One product of the model, whose parts are projections of the same input. It may have several
// members, such as heads or experts, with terms of their own. A token then visits `visits` of them,
// and its rows of inputs and sums hold those visits side by side.
struct LowRankSite {
  static constexpr int kMaxParts = 8;

  enum class Kind : uint8_t {
    kProduct,
    kTable,        // the input is one int32: the place of the 1 in a row of zeros
    kHeads,        // visit i is to member i
    kExpertsUp,    // visits are routed and share one input, and their terms replace the sums
    kExpertsDown,  // visits are routed, and their terms are weighted and added to the same sums
  };

  Kind kind = Kind::kProduct;
  Gate gate = Gate::kNone;
  int members = 1;
  int visits = 1;
  int first_term = 0;  // those of each member follow those of the one before
  int inputs = 0;
  int parts = 0;
  int starts[kMaxParts + 1] = {};  // the first column of each part, then the end of the last

  constexpr int outputs(int part) const { return starts[part + 1] - starts[part]; }
  constexpr bool is_routed() const {
    return kind == Kind::kExpertsUp || kind == Kind::kExpertsDown;
  }
  constexpr int term(int member, int part) const { return first_term + member * parts + part; }
  constexpr int first_input(int visit) const {
    return kind == Kind::kExpertsUp ? 0 : visit * inputs;
  }
  constexpr int first_sum(int visit) const {
    return kind == Kind::kExpertsDown ? 0 : visit * starts[parts];
  }
};

struct LowRankSpec {
  std::vector<LowRankSite> sites;
  int max_rank = 0;  // a multiple of kRankStep
  int adapters = 0;  // in the bank
};

// A term enters before the gate, so a site with a gate has it applied here and not by its product.
struct LowRankOperands {
  LowRankSite site;
  Tensor input;    // of the activation type
  Tensor sums;     // what the product wrote: float32, or of the activation type as a gate needs
  Tensor gated{};  // with a gate, gets the result, and `sums` is then left in any state
  const int32_t* tokens = nullptr;  // which of the batch's each row is; null: all, in order
  Routing routing{};                // of a site that is routed
};

struct LowRankArguments : LowRankOperands {
  const Batch& batch;
  AdapterBank bank;
};

class LowRankOp : public Op {
 public:
  // Comes once in each step that has a bank, after StepOps::begin.
  virtual void begin(const Batch& /*batch*/, const AdapterBank& /*bank*/) const {}

  // Comes after the site's product.
  virtual void run(const LowRankArguments& arguments) const = 0;
};

}  // namespace sapwood
