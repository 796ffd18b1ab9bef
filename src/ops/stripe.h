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

class MergeOp : public Op {
 public:
  // All are float32. `partials` is [ranks * tokens, heads * size] and `log_totals` is
  // [ranks * tokens, heads], rank by rank; `output` is [tokens, heads * size]. A partial that saw
  // no position has a log total of minus infinity, and may hold any bits.
  virtual void run(Tensor partials, Tensor log_totals, Tensor output) const = 0;
};

}  // namespace sapwood
