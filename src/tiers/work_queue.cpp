#include "tiers/work_queue.h"

#include <utility>

namespace sapwood {

WorkQueue::WorkQueue(int threads) {
  for (int thread = 0; thread < threads; ++thread) {
    threads_.emplace_back([this] { work(); });
  }
}

WorkQueue::~WorkQueue() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  posted_.notify_all();
}

void WorkQueue::post(std::function<void()> job) {
  const std::scoped_lock lock(mutex_);
  jobs_.push_back(std::move(job));
  posted_.notify_one();
}

void WorkQueue::work() {
  while (true) {
    std::unique_lock lock(mutex_);
    posted_.wait(lock, [this] { return closed_ || !jobs_.empty(); });
    if (jobs_.empty()) {
      return;
    }
    const std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    job();
  }
}

}  // namespace sapwood
