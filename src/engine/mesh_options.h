// What a user may choose about ranks and replicas.
#pragma once

#include <cstdint>

namespace sapwood {

enum class Balancing : uint8_t { kCacheAware, kRoundRobin, kRequests, kTokens, kBootstrapRoom };

struct MeshOptions {
  int tensor_ranks = 1;
  int expert_groups = 1;
  int replicas = 1;
  Balancing balancing = Balancing::kCacheAware;
};

}  // namespace sapwood
