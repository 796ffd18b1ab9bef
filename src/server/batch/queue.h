// Takes each stored batch from its creation to a final status, on a thread of its own.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "server/batch/runner.h"
#include "server/batch/storage.h"

namespace sapwood {

// Safe to use from many threads.
class BatchQueue {
 public:
  // Takes up the batches that an earlier run has left unfinished.
  BatchQueue(Service& service, Storage& storage);
  ~BatchQueue() { stop(); }

  Storage& storage() const { return storage_; }

  Result<BatchRecord> create(BatchRecord batch);
  Result<BatchRecord> cancel(std::string_view id);

  // Aborts the open requests, and leaves their batches for the next run.
  void stop();

 private:
  void run();
  void post(const std::string& id);
  void read_mail();
  // Runs `begin` or `check`, and fails the batch if that throws.
  void attend(const std::string& id, void (BatchQueue::*step)(const std::string&));
  void begin(const std::string& id);
  void check(const std::string& id);
  void finish(const std::string& id, const Journal& journal);
  void retire(const std::string& id);

  Storage& storage_;
  const std::string model_name_;
  std::atomic<bool> is_stopping_ = false;
  std::mutex mutex_;
  std::vector<std::string> mail_;  // ids of batches that were created or cancelled

  // Only the thread touches these.
  std::set<std::string> waiting_;  // ids sort by age
  std::map<std::string, std::unique_ptr<BatchWork>> active_;
  BatchRunner runner_;
  std::thread thread_;
};

}  // namespace sapwood
