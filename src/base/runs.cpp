#include "base/runs.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <latch>
#include <mutex>
#include <system_error>
#include <thread>

#include "base/arithmetic.h"

namespace sapwood {
namespace {

// The caller waits for runs, not for threads: a thread that wakes late finds nothing left to take.
struct Batch {
  Batch(size_t total, size_t run_length, const RunWork& work)
      : total(total), run_length(run_length), work(work), unfinished(ceil_div(total, run_length)) {}

  void take_runs() {
    for (size_t first = next.fetch_add(run_length); first < total;
         first = next.fetch_add(run_length)) {
      work(first, std::min(run_length, total - first));
      unfinished.count_down();
    }
  }

  const size_t total;
  const size_t run_length;
  const RunWork& work;  // valid while any run is unfinished
  std::latch unfinished;
  std::atomic<size_t> next = 0;
};

// Threads for the whole process. They start when wanted, and end after a while with no work.
class Crew {
 public:
  void invite(const std::shared_ptr<Batch>& batch, size_t count) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(invitations_, [](const auto& old) { return old->next >= old->total; });
    invitations_.insert(invitations_.end(), count, batch);
    try {
      for (; idle_ < invitations_.size(); ++idle_) {
        std::thread([this] { serve(); }).detach();
      }
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer threads will do
    }
    invited_.notify_one();
  }

 private:
  // Each thread wakes the next, so a batch that is soon done wakes few.
  void serve() {
    std::unique_lock lock(mutex_);
    const auto is_invited = [this] { return !invitations_.empty(); };
    while (invited_.wait_for(lock, std::chrono::seconds(30), is_invited)) {
      const std::shared_ptr<Batch> batch = std::move(invitations_.front());
      invitations_.pop_front();
      if (batch->next < batch->total) {
        --idle_;
        lock.unlock();
        invited_.notify_one();
        batch->take_runs();
        lock.lock();
        ++idle_;
      }
    }
    --idle_;
  }

  std::mutex mutex_;
  std::condition_variable invited_;
  std::deque<std::shared_ptr<Batch>> invitations_;
  size_t idle_ = 0;
};

}  // namespace

void for_each_run(size_t total, size_t run_length, int threads, const RunWork& work) {
  static Crew& crew = *new Crew;  // never destroyed, since its threads may outlive main
  const auto batch = std::make_shared<Batch>(total, run_length, work);
  if (const size_t wanted = std::min<size_t>(threads, ceil_div(total, run_length)); wanted > 1) {
    crew.invite(batch, wanted - 1);
  }
  batch->take_runs();
  batch->unfinished.wait();
}

}  // namespace sapwood
