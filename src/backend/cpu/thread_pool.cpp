#include "backend/cpu/thread_pool.h"

#include <emmintrin.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <climits>
#include <system_error>

#include "base/error.h"

namespace sapwood::cpu {
namespace {

// Outlasts the gap between two steps, and wastes little of a core that others want.
constexpr std::chrono::microseconds kSpinTime(200);

}  // namespace

void ThreadPool::Signal::wait_while(uint32_t unwanted) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  for (int spins = 1; value == unwanted; ++spins) {
    _mm_pause();
    if (spins % 64 == 0 && std::chrono::steady_clock::now() > deadline) {
      ++sleepers;
      syscall(SYS_futex, &value, FUTEX_WAIT_PRIVATE, unwanted, nullptr);
      --sleepers;
    }
  }
}

void ThreadPool::Signal::wake() {
  if (sleepers > 0) {
    syscall(SYS_futex, &value, FUTEX_WAKE_PRIVATE, INT_MAX);
  }
}

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  SAPWOOD_CHECK(threads > 0);
  try {
    for (int thread = 1; thread < threads; ++thread) {
      helpers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (const std::system_error& error) {
    stop();
    throw StartupError("cannot start {} threads: {}", threads, error.what());
  }
}

ThreadPool::~ThreadPool() {
  stop();
}

void ThreadPool::stop() {
  stopping_ = true;
  ++loops_.value;
  loops_.wake();
  for (std::thread& helper : helpers_) {
    helper.join();
  }
}

void ThreadPool::run(int count, const void* body, Call call) {
  if (count <= 1 || helpers_.empty()) {
    for (int task = 0; task < count; ++task) {
      call(body, task, 0);
    }
    return;
  }
  body_ = body;
  call_ = call;
  const auto boundary = [&](int64_t thread) {
    return static_cast<int32_t>(thread * count / size());
  };
  for (int thread = 0; thread < size(); ++thread) {
    shares_[thread].tasks.store({boundary(thread), boundary(thread + 1)},
                                std::memory_order_relaxed);
  }
  members_.value = kOpen;
  ++loops_.value;
  loops_.wake();

  work(0);
  for (uint32_t inside = members_.value -= kOpen; inside > 0; inside = members_.value) {
    members_.wait_while(inside);
  }
}

void ThreadPool::serve(int thread) {
  pthread_setname_np(pthread_self(), "sapwood-cpu");
  for (uint32_t seen = 0; !stopping_;) {
    loops_.wait_while(seen);
    seen = loops_.value;
    uint32_t members = members_.value;
    while (members >= kOpen && !members_.value.compare_exchange_weak(members, members + 1)) {
    }
    if (members >= kOpen) {
      work(thread);
      if (--members_.value == 0) {
        members_.wake();
      }
    }
  }
}

void ThreadPool::work(int thread) {
  for (int offset = 0; offset < size(); ++offset) {
    std::atomic<Range>& tasks = shares_[(thread + offset) % size()].tasks;
    const bool own = offset == 0;
    for (Range left = tasks; left.begin < left.end; left = tasks) {
      const Range rest = own ? Range{left.begin + 1, left.end} : Range{left.begin, left.end - 1};
      if (tasks.compare_exchange_weak(left, rest)) {
        call_(body_, own ? left.begin : rest.end, thread);
      }
    }
  }
}

}  // namespace sapwood::cpu
