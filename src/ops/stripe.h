// Attention over a cache whose positions are dealt out to several ranks in turn.
//
// Row `loc` of a plane lives on rank `loc % ranks`, at row `loc / ranks`. The number of ranks
// divides the tokens of a page, so the same holds for the positions of a sequence, and a rank's
// stripe is an ordinary cache with the same page tables and smaller pages. Each rank attends to its
// own stripe, and the partial results merge by the logarithms of their total weights.
#pragma once

#include "format/tensor.h"
#include "ops/op.h"

namespace sapwood {

struct Stripe {
  int index = 0;
  int ranks = 1;  // a power of two

  constexpr explicit operator bool() const { return ranks > 1; }
  constexpr bool holds(int position) const { return position % ranks == index; }
  // How many earlier positions it holds, which is the place of one that it holds.
  constexpr int before(int position) const { return (position + ranks - 1 - index) / ranks; }
};

// Cuts one stripe's results into a message for each rank, with the heads that this one has.
struct DealArguments {
  Tensor partials;    // [tokens, ranks * heads * size] of the activation type
  Tensor log_totals;  // float32 [tokens, ranks * heads]
  // Both have [ranks * tokens] rows, from this rank on and round.
  Tensor dealt_partials;
  Tensor dealt_log_totals;
  int first_rank = 0;
};

class MergeOp : public Op {
 public:
  virtual void run(const DealArguments& arguments) const = 0;

  // `partials` is [ranks * tokens, heads * size] and `log_totals` is [ranks * tokens, heads],
  // stripe by stripe; `output` is [tokens, heads * size]. The types are as above. A partial that
  // saw no position has a log total of minus infinity, and may hold any bits.
  virtual void run(Tensor partials, Tensor log_totals, Tensor output) const = 0;
};

}  // namespace sapwood
