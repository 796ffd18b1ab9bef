// Lets kernels that know only whole caches attend to a stripe; see ops/stripe.h.
#pragma once

#include <algorithm>
#include <span>

#include "base/arithmetic.h"
#include "format/mesh.h"
#include "ops/stripe.h"

namespace sapwood::cpu {

// Cuts adjacent tokens into runs of at most `longest`, within which they lie `spacing` apart. With
// the ranks as the spacing, each token of a run sees one more position of a stripe than the last.
struct SpacedRuns {
  int first_token = 0;
  int tokens = 0;
  int longest = 1;
  int spacing = 1;

  int count() const {
    const int block = longest * spacing;
    return tokens / block * spacing + std::min(tokens % block, spacing);
  }

  // Its first token, and how many it has.
  Portion operator[](int run) const {
    const int offset = run / spacing * longest * spacing + run % spacing;
    return {first_token + offset, std::min(longest, ceil_div(tokens - offset, spacing))};
  }
};

inline Tensor spaced_rows(Tensor tensor, Portion run, int spacing) {
  return {tensor.row(run.first), tensor.dtype, run.count, tensor.columns, tensor.stride * spacing};
}

// Copies dense floats into the rows of `target`.
inline void spread(const float* values, Tensor target) {
  for (int row = 0; row < target.rows; ++row) {
    std::copy_n(values + row * target.columns, target.columns, target.row<float>(row));
  }
}

// Writes to `table` where the stripe keeps those of the rows that it holds.
inline std::span<int32_t> own_rows(std::span<const int32_t> rows, Stripe stripe, int32_t* table) {
  size_t count = 0;
  for (const int32_t row : rows) {
    if (stripe.holds(row)) {
      table[count++] = stripe.before(row);
    }
  }
  return {table, count};
}

}  // namespace sapwood::cpu
