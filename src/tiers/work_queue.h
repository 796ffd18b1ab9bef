// Threads that run blocking jobs, which they take in the order of posting.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace sapwood {

class WorkQueue {
 public:
  explicit WorkQueue(int threads);
  // Runs the jobs that are left.
  ~WorkQueue();

  void post(std::function<void()> job);

 private:
  void work();

  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::function<void()>> jobs_;
  bool closed_ = false;
  std::vector<std::jthread> threads_;  // last, so that they end first
};

}  // namespace sapwood
