// Turns a plan into a batch, and what the device answers back into the order of the plan.
//
// Rows that feed one token come first, so that a kernel can treat the two kinds apart. Sampled rows
// and scored tokens follow the order of the batch.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "exec/buckets.h"
#include "exec/messages.h"
#include "step/plan.h"

namespace sapwood {

// What decides how a step is padded, and whether it can be a round. Attention groups agree on one.
struct Pace {
  static Pace of(const StepPlan& plan, int graph_rows);

  bool fits_graph() const { return decodes && rows > 0 && rows <= graph_rows; }
  int padded_rows() const { return fits_graph() ? graph_bucket(rows, graph_rows) : rows; }

  int rows = 0;    // of the busiest group
  int tokens = 0;  // the most of any
  int graph_rows = 0;
  int busiest_group = 0;
  bool decodes = false;    // every row feeds one token and samples
  bool continues = false;  // and that token is the last that it sampled
};

struct PackingLimits {
  StepLimits step;
  int vocabulary = 0;
  int graph_rows = 0;          // 0: no graphs
  int mixed_graph_tokens = 0;  // 0: none for steps with prompts
  int state_width = 0;
  int samples = 0;  // in a step
  int stages = 1;
  int micro_batch_tokens = 0;  // the fewest; 0: steps are not cut
  bool cuts_rounds = false;

  SlotId spare_slot() const { return SlotId(step.slots); }
  int micro_batches(int tokens) const {
    return count_micro_batches(tokens, micro_batch_tokens, stages);
  }
};

// Kept from step to step, so that its lists keep their memory.
class PackedStep {
 public:
  explicit PackedStep(const PackingLimits& limits) : limits_(limits) {}

  // Writes the upload into `staging`. The bindings stand in for the plan's own. A plan with no rows
  // becomes one padding row that samples nothing, unless the pace asks for more. Aborts if the plan
  // exceeds the limits.
  void pack(const StepPlan& plan, std::span<const PageBinding> bindings, Arena staging,
            const Pace& pace = {}, const RoundShape& round = {});

  const StepSizes& sizes() const { return sizes_; }
  // Whether the step is padded to a bucket.
  bool fits_graph() const { return fits_graph_; }
  bool has_rows() const { return !receipts_.empty(); }
  std::span<const int> order() const { return order_; }
  int first_token_of(int plan_row) const { return receipts_[plan_row].first_token; }
  // The first row of logits of a plan's row that samples.
  int sample_of(int plan_row) const { return first_sample(receipts_[plan_row]); }

  StepResult unpack(Arena staging) const;

 private:
  // What outlives the plan of one of its rows.
  struct Receipt {
    SlotId slot;
    uint32_t generation = 0;
    int32_t first_plan_token = 0;
    int32_t first_token = 0;  // its first row in activations
    int32_t sample = -1;      // its place among the sampled rows, if it is one
    int32_t first_score = 0;
    int32_t scored_count = 0;
    int32_t top_count = 0;
    int32_t first_plan_watched = 0;
    int32_t watched_count = 0;
    bool wants_logprob = false;
    bool wants_state = false;
  };

  void check(const StepRow& row) const;
  void order_rows(const StepPlan& plan);
  void count(const StepPlan& plan);
  void pad(const Pace& pace);
  void pad_mixed(const StepPlan& plan);
  int count_parts(const Pace& pace) const;
  void cut(const Upload& upload);
  void write_rows(const StepPlan& plan, const Upload& upload) const;
  void write_padding(const Upload& upload) const;
  void write_watched(const StepPlan& plan, const Upload& upload) const;
  int first_sample(const Receipt& receipt) const { return receipt.sample * sizes_.round.width; }
  // Scores are numbered as in StepSizes.
  int sample_score(int sample) const { return sample - sizes_.first_scored_sample; }
  int prompt_score(const Receipt& receipt, int index) const {
    return sizes_.scored_samples + receipt.first_score + index;
  }
  TokenScore read_score(const Download& download, const Receipt& receipt, int score) const;
  void read_sample(const Download& download, const Receipt& receipt, int sample,
                   StepResult& result) const;

  const PackingLimits& limits_;
  StepId id_;
  StepSizes sizes_;
  BatchShape unpadded_;
  bool fits_graph_ = false;
  std::vector<Receipt> receipts_;  // in the order of the plan
  std::vector<int> order_;         // the plan's row for each row of the batch
};

}  // namespace sapwood
