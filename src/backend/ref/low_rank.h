// The reference op for adapters.
#pragma once

#include <memory>

#include "ops/low_rank.h"

namespace sapwood::ref {

// The term of one visit of a row, for one part of a site, on a host.
struct HostTerm {
  HostTerm(const LowRankArguments& arguments, int row, int visit, int part);

  // What `down` gives at this rank for a site that is a table.
  float look_up(int index) const { return down[int64_t{index} * inputs + *entry]; }

  const float* input = nullptr;
  const int32_t* entry = nullptr;  // in its place, for a table
  int inputs = 0;
  float* sums = nullptr;
  const float* down = nullptr;
  const float* up = nullptr;
  int rank = 0;
  float scale = 0;
};

std::unique_ptr<LowRankOp> make_low_rank();

}  // namespace sapwood::ref
