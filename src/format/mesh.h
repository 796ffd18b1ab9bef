// The ranks that serve a model, and one rank's place among them. It is passed in, never global.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/arithmetic.h"

namespace sapwood {

// A run of indices.
struct Portion {
  int first = 0;
  int count = 0;

  constexpr int end() const { return first + count; }
};

// One of several ranks that divide something between them.
struct Peer {
  int index = 0;
  int peers = 1;

  // Its portion of `total`, in whole units, of which the last may be short. With fewer units than
  // peers, neighbours get the same one.
  constexpr Portion portion(int64_t total, int64_t unit = 1) const {
    const int64_t units = ceil_div(total, unit);
    const int64_t first = index * units / peers;
    const int64_t end = std::max((index + 1) * units / peers, first + 1);
    return {static_cast<int>(first * unit),
            static_cast<int>(std::min(end * unit, total) - first * unit)};
  }
};

struct Mesh {
  int replicas = 1;       // each has all of the model, and its own scheduler and cache
  int tensor_ranks = 1;   // of a replica, which divide every layer
  int expert_groups = 1;  // of those ranks; each holds some of the routed experts
  int rank = 0;           // within its replica

  constexpr int devices() const { return replicas * tensor_ranks; }
  constexpr bool is_divided() const { return tensor_ranks > 1; }

  constexpr Peer in_replica() const { return {rank, tensor_ranks}; }
  constexpr Peer among_expert_groups() const { return {rank / group_ranks(), expert_groups}; }
  constexpr Peer in_expert_group() const { return {rank % group_ranks(), group_ranks()}; }
  constexpr int group_ranks() const { return tensor_ranks / expert_groups; }
};

}  // namespace sapwood
