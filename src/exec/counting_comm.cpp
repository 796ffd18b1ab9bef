#include "exec/counting_comm.h"

#include <algorithm>

namespace sapwood {

void CountingComm::all_reduce(Tensor partial, Tensor /*output*/, bool /*accumulate*/) {
  add(2 * partial.bytes() * (team_.size - 1) / team_.size);
}

void CountingComm::all_gather(Tensor whole, int /*unit*/) {
  add(whole.bytes() * (team_.size - 1) / team_.size);
}

void CountingComm::exchange(std::span<const Tensor> sent, std::span<const Tensor> /*received*/) {
  int64_t bytes = 0;
  for (int member = 0; member < std::ssize(sent); ++member) {
    bytes += member != team_.index_of(rank_) ? sent[member].bytes() : 0;
  }
  add(bytes);
}

Comm& CountingComm::among(Team team) {
  const auto known = std::ranges::find(teams_, team, &CountingComm::team_);
  return known != teams_.end() ? *known : teams_.emplace_back(team, rank_, count_);
}

void CountingComm::add(int64_t sent_bytes) {
  count_.sent_bytes += sent_bytes;
  count_.meetings += team_.size > 1 ? 1 : 0;
}

}  // namespace sapwood
