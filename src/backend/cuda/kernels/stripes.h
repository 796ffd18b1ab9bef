// A stripe of the cache as kernels see it, and the merge of stripes; see ops/stripe.h.
#pragma once

#include <bit>

#include "backend/cuda/kernels/queue.h"
#include "ops/stripe.h"

namespace sapwood::cuda {

// Numbers the positions that a stripe holds from 0, without a division. Kernels walk these places,
// which in a whole cache are the positions themselves.
struct Places {
  Places() = default;
  explicit Places(Stripe stripe)
      : index(stripe.index),
        shift(std::countr_zero<unsigned>(stripe.ranks)),
        lead(stripe.ranks - 1 - stripe.index) {}

  constexpr int before(int position) const { return (position + lead) >> shift; }
  constexpr int through(int position) const { return before(position + 1); }
  constexpr bool holds(int position) const { return position_of(position >> shift) == position; }
  constexpr int position_of(int place) const { return (place << shift) + index; }

  int index = 0;
  int shift = 0;
  int lead = 0;
};

// As MergeOp, for bfloat16 heads whose size is a multiple of 8.
void deal_stripe(const Queue& queue, const DealArguments& arguments);
void merge_stripes(const Queue& queue, Tensor partials, Tensor log_totals, Tensor output);

}  // namespace sapwood::cuda
