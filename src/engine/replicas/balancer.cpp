#include "engine/replicas/balancer.h"

#include <algorithm>
#include <functional>
#include <string>
#include <utility>

#include "base/arithmetic.h"

namespace sapwood {
namespace {

constexpr int kBlockTokens = 16;

// An open request weighs as much as prefilling this many tokens. So a prefix that all requests
// share holds them on one replica only until that is busier by its length divided by this.
constexpr int kRequestTokens = 128;

}  // namespace

Balancer::Trail Balancer::trail_of(const Request& request) {
  Trail trail;
  uint64_t hash = std::hash<std::string>()(request.cache_salt);
  for (size_t position = 0; position < request.prompt.size(); ++position) {
    hash = random_bits(hash, request.prompt[position]);
    if ((position + 1) % kBlockTokens == 0) {
      trail.push_back(hash);
    }
  }
  return trail;
}

Balancer::Balancer(Balancing method, int replicas, int64_t cache_tokens)
    : method_(method),
      set_blocks_(method == Balancing::kCacheAware ? cache_tokens / kBlockTokens / 2 : 0),
      replicas_(replicas) {}

int64_t Balancer::Replica::known_blocks(const Trail& trail) const {
  const auto is_known = [&](uint64_t hash) {
    return recent.contains(hash) || older.contains(hash);
  };
  return std::ranges::find_if_not(trail, is_known) - trail.begin();
}

int64_t Balancer::cost(const Replica& replica, const Load& load,
                       std::span<const Trail> trails) const {
  if (method_ != Balancing::kCacheAware) {
    return method_ == Balancing::kRequests ? load.requests
           : method_ == Balancing::kTokens ? load.tokens
                                           : 0;
  }
  int64_t saved_tokens = 0;  // prompts that come together mostly share what they find
  for (const Trail& trail : trails) {
    saved_tokens = std::max(saved_tokens, replica.known_blocks(trail) * kBlockTokens);
  }
  return int64_t{load.requests} * kRequestTokens - saved_tokens;
}

int Balancer::choose(std::span<const Trail> trails, std::span<const Load> loads) const {
  std::vector<std::pair<int64_t, int64_t>> costs(replicas_.size());
  for (size_t index = 0; index < costs.size(); ++index) {
    costs[index] = {cost(replicas_[index], loads[index], trails), replicas_[index].last_turn};
  }
  return static_cast<int>(std::ranges::min_element(costs) - costs.begin());
}

// A prompt's end goes in first, so that its start is the last to be forgotten.
void Balancer::remember(int replica, std::span<const Trail> trails) {
  Replica& chosen = replicas_[replica];
  chosen.last_turn = ++turns_;
  for (const Trail& trail : trails) {
    for (int64_t block = std::min(std::ssize(trail), 2 * set_blocks_) - 1; block >= 0; --block) {
      if (std::ssize(chosen.recent) == set_blocks_) {
        chosen.older = std::exchange(chosen.recent, {});
      }
      chosen.recent.insert(trail[block]);
    }
  }
}

void Balancer::forget_prefixes() {
  for (Replica& replica : replicas_) {
    replica.recent.clear();
    replica.older.clear();
  }
}

}  // namespace sapwood
