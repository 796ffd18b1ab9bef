// The reference op for adapters.
#pragma once

#include <memory>

#include "ops/low_rank.h"

namespace sapwood::ref {

// A token's term for one part of a site, on a host.
struct HostTerm {
  HostTerm(const LowRankArguments& arguments, int token, int part);

  const float* down = nullptr;
  const float* up = nullptr;
  int rank = 0;
  float scale = 0;
};

std::unique_ptr<LowRankOp> make_low_rank();

}  // namespace sapwood::ref
