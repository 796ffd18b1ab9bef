// The latest responses of /v1/responses, kept in memory so that they can be fetched and continued.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

#include "server/api/transcript.h"

namespace sapwood {

struct StoredResponse {
  std::string id;
  std::string document;
  Transcript conversation;  // from its start, and with this response's output
  bool is_running = false;  // in the background
};

// Safe to use from many threads. When it is full, the least recently used responses go.
class ResponseStore {
 public:
  ResponseStore() = default;
  explicit ResponseStore(size_t capacity_bytes) : capacity_bytes_(capacity_bytes) {}

  void put(StoredResponse response);                                  // replaces one of the same id
  std::shared_ptr<const StoredResponse> find(const std::string& id);  // null if it is not there
  bool erase(const std::string& id);

 private:
  struct Entry {
    std::shared_ptr<const StoredResponse> response;
    size_t bytes;
  };

  void remove(std::list<Entry>::iterator entry);

  size_t capacity_bytes_ = size_t{256} << 20;
  std::mutex mutex_;
  size_t bytes_ = 0;
  std::list<Entry> entries_;  // the most recently used first
  std::unordered_map<std::string, std::list<Entry>::iterator> by_id_;
};

}  // namespace sapwood
