#include "server/api/response_store.h"

#include "base/check.h"

namespace sapwood {

void ResponseStore::put(StoredResponse response) {
  const size_t bytes = sizeof response + response.document.size() + response.conversation.bytes();
  if (bytes > capacity_bytes_) {
    return;
  }
  const auto stored = std::make_shared<const StoredResponse>(std::move(response));
  const std::lock_guard lock(mutex_);
  if (const auto earlier = by_id_.find(stored->id); earlier != by_id_.end()) {
    remove(earlier->second);
  }
  entries_.push_front({stored, bytes});
  SAPWOOD_CHECK(by_id_.emplace(stored->id, entries_.begin()).second);
  bytes_ += bytes;
  while (bytes_ > capacity_bytes_) {
    remove(std::prev(entries_.end()));
  }
}

std::shared_ptr<const StoredResponse> ResponseStore::find(const std::string& id) {
  const std::lock_guard lock(mutex_);
  const auto found = by_id_.find(id);
  if (found == by_id_.end()) {
    return nullptr;
  }
  entries_.splice(entries_.begin(), entries_, found->second);
  return found->second->response;
}

bool ResponseStore::erase(const std::string& id) {
  const std::lock_guard lock(mutex_);
  const auto found = by_id_.find(id);
  if (found == by_id_.end()) {
    return false;
  }
  remove(found->second);
  return true;
}

void ResponseStore::remove(std::list<Entry>::iterator entry) {
  bytes_ -= entry->bytes;
  by_id_.erase(entry->response->id);
  entries_.erase(entry);
}

}  // namespace sapwood
