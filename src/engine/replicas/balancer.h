// Chooses a replica for each request. It asks no replica what it has cached, but remembers what it
// sent there, so a wrong guess costs a prefill and nothing else. It has no threads or clock.
#pragma once

#include <cstdint>
#include <span>
#include <unordered_set>
#include <vector>

#include "engine/setup/mesh_options.h"
#include "step/request.h"

namespace sapwood {

class Balancer {
 public:
  struct Load {
    int requests = 0;    // that have not ended
    int64_t tokens = 0;  // of their prompts
  };

  // One hash for each whole block of a prompt, which covers the salt and all tokens up to there.
  using Trail = std::vector<uint64_t>;
  static Trail trail_of(const Request& request);

  // `cache_tokens` is what one replica holds; 0 if it shares no prefixes.
  Balancer(Balancing method, int replicas, int64_t cache_tokens);

  // Of equals, the one that has gone longest without a request.
  int choose(std::span<const Trail> trails, std::span<const Load> loads) const;
  void remember(int replica, std::span<const Trail> trails);
  void forget_prefixes();

 private:
  // Each set holds up to half a cache. When `recent` is full, it replaces `older`.
  struct Replica {
    std::unordered_set<uint64_t> recent;
    std::unordered_set<uint64_t> older;
    int64_t last_turn = 0;

    int64_t known_blocks(const Trail& trail) const;
  };

  int64_t cost(const Replica& replica, const Load& load, std::span<const Trail> trails) const;

  Balancing method_;
  int64_t set_blocks_;
  std::vector<Replica> replicas_;
  int64_t turns_ = 0;
};

}  // namespace sapwood
