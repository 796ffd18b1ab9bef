#include "server/inbox.h"

#include <numeric>
#include <utility>

namespace sapwood {
namespace {

size_t count_logprobs(const std::vector<TokenScore>& scores) {
  return scores.empty() ? 0 : scores.size() * (1 + scores[0].top.size() + scores[0].watched.size());
}

size_t count_entries(const Chunk& chunk) {
  const size_t states = chunk.states.empty() ? 0 : chunk.states.size() * chunk.states[0].size();
  return chunk.tokens.size() + count_logprobs(chunk.output_scores) +
         count_logprobs(chunk.prompt_scores) + states;
}

}  // namespace

Inbox::Inbox(int choices, int interval_tokens, Wake wake)
    : interval_tokens_(interval_tokens),
      wake_(std::move(wake)),
      slots_(choices),
      running_(choices) {}

void Inbox::put(int index, Chunk chunk) {
  const std::lock_guard lock(mutex_);
  const bool had_ready = !ready_.empty();
  const bool is_last = chunk.finish.has_value();
  Slot& slot = slots_[index];
  slot.chunk.append(std::move(chunk));
  running_ -= is_last ? 1 : 0;

  if (interval_tokens_ > 0) {
    const bool is_first = !std::exchange(slot.has_started, true);
    if (!slot.is_ready && (is_first || is_last || slot.chunk.tokens.size() >= interval_tokens_)) {
      slot.is_ready = true;
      ready_.push_back(index);
    }
  } else if (running_ == 0) {
    ready_.resize(slots_.size());
    std::iota(ready_.begin(), ready_.end(), 0);
  }
  // Under the lock, so that no wake is on its way once `close` has returned.
  if (!had_ready && !ready_.empty() && wake_) {
    wake_();
  }
}

void Inbox::take(Delivery& delivery) {
  delivery.indexes.clear();
  delivery.chunks.clear();
  const std::lock_guard lock(mutex_);
  delivery.indexes.swap(ready_);
  for (const int index : delivery.indexes) {
    delivery.chunks.push_back(std::exchange(slots_[index].chunk, {}));
    slots_[index].is_ready = false;
  }
  delivery.is_last = running_ == 0;
}

size_t Inbox::backlog() const {
  const std::lock_guard lock(mutex_);
  size_t entries = 0;
  for (const int index : ready_) {
    entries += count_entries(slots_[index].chunk);
  }
  return entries;
}

bool Inbox::close() {
  const std::lock_guard lock(mutex_);
  wake_ = nullptr;
  return running_ > 0;
}

}  // namespace sapwood
