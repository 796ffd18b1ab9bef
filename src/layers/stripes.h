// How the ranks that each cache a stripe of the positions attend together; see ops/stripe.h.
//
// They would otherwise cache the same keys, for different query heads. So each gathers the queries
// of all, attends to its stripe, and sends every head's partial result to the rank that has the
// head.
#pragma once

#include <memory>

#include "layers/builder.h"
#include "layers/step.h"

namespace sapwood {

class Stripes {
 public:
  // Of all ranks' heads, over this rank's stripe.
  struct Partials {
    Tensor outputs;
    Tensor log_totals;
  };

  // `heads` is the number of query heads on each rank.
  Stripes(const Builder& builder, int heads);

  Stripe own() const { return stripe_; }
  // Of a page that has one row for each position.
  PageCut cut() const {
    return {.peer = {stripe_.index, stripe_.ranks}, .rounds = page_rows_, .is_stripe = true};
  }
  int all_heads() const { return heads_ * stripe_.ranks; }

  // Returns every rank's `part` side by side, and then what they have in `common`. All are
  // activations.
  Tensor gather(Step& step, Tensor part, Tensor common = {}) const;
  // Writes the results of this rank's heads.
  void merge(Step& step, const Partials& partials, Tensor output) const;

 private:
  Team team_;
  Stripe stripe_;
  int heads_;
  int page_rows_;  // of this stripe
  std::unique_ptr<MergeOp> merge_;
};

}  // namespace sapwood
