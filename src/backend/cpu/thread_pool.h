// Threads that share out the tasks of one loop after another, microseconds apart.
//
// Each thread starts on its own run of tasks, in order, so that it streams through memory. One that
// runs out takes tasks from the far end of another's. The caller works too, and waits only for the
// threads that have joined the loop, so one that is asleep or has lost its core holds nobody up.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace sapwood::cpu {

class ThreadPool {
 public:
  explicit ThreadPool(int threads);  // the caller included
  ~ThreadPool();

  int size() const { return static_cast<int>(shares_.size()); }

  // Calls `body(task, thread)` once for each task in [0, count). It must not throw.
  template <class Body>
  void run(int count, const Body& body) {
    run(count, &body, [](const void* erased, int task, int thread) {
      (*static_cast<const Body*>(erased))(task, thread);
    });
  }

 private:
  using Call = void (*)(const void* body, int task, int thread);

  struct Range {
    int32_t begin = 0;
    int32_t end = 0;
  };
  struct alignas(64) Share {
    alignas(8) std::atomic<Range> tasks;
  };

  // A number that threads can wait on. They spin for a moment first, and then sleep.
  struct alignas(64) Signal {
    void wait_while(uint32_t unwanted);
    void wake();

    std::atomic<uint32_t> value = 0;
    std::atomic<int> sleepers = 0;
  };

  void run(int count, const void* body, Call call);
  void serve(int thread);
  void work(int thread);
  void stop();

  static constexpr uint32_t kOpen = 1U << 31;

  Signal loops_;    // counts them
  Signal members_;  // the helpers inside the loop, and kOpen while more may join
  const void* body_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> stopping_ = false;
  std::vector<Share> shares_;
  std::vector<std::thread> helpers_;
};

}  // namespace sapwood::cpu
