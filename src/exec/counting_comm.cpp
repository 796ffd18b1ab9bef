#include "exec/counting_comm.h"

#include <algorithm>

namespace sapwood {
namespace {

int64_t bytes_of(const Tensor& message) {
  return int64_t{message.rows} * message.columns * element_bytes(message.dtype);
}

}  // namespace

void CountingComm::all_reduce(Tensor partial, Tensor /*output*/, bool /*accumulate*/) {
  add(2 * bytes_of(partial) * (team_.size - 1) / team_.size);
}

void CountingComm::all_gather(Tensor whole, Portion /*own*/) {
  add(bytes_of(whole) * (team_.size - 1) / team_.size);
}

void CountingComm::exchange(std::span<const Tensor> sent, std::span<const Tensor> /*received*/) {
  int64_t bytes = 0;
  for (int member = 0; member < std::ssize(sent); ++member) {
    bytes += member != team_.index_of(rank_) ? bytes_of(sent[member]) : 0;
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
