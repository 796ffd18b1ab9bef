// Where a fixed number of threads wait for each other, again and again, often microseconds apart.
#pragma once

#include <emmintrin.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

namespace sapwood {

// As `value.wait(old)`, but it spins for longer than one rank usually lags behind another, and than
// the gap between two steps. It then stays awake, but gives way to other threads, until it has
// waited for `wakeful_time`.
template <class T>
void await_change(const std::atomic<T>& value, typename std::atomic<T>::value_type old,
                  std::chrono::nanoseconds wakeful_time = {}) {
  constexpr std::chrono::microseconds kSpinTime(200);
  const auto waited = [start = std::chrono::steady_clock::now()] {
    return std::chrono::steady_clock::now() - start;
  };
  for (int spins = 1; value == old && (spins % 64 != 0 || waited() < kSpinTime); ++spins) {
    _mm_pause();
  }
  while (value == old && waited() < wakeful_time) {
    std::this_thread::yield();
  }
  value.wait(old);
}

class Barrier {
 public:
  explicit Barrier(int threads) : threads_(threads) {}

  // Stays awake for about as long as it has worked since the last meeting, and then sleeps. All see
  // afterwards what any wrote before.
  void meet();

 private:
  using Clock = std::chrono::steady_clock;

  const int threads_;
  alignas(64) std::atomic<int> arrived_ = 0;
  alignas(64) std::atomic<uint32_t> round_ = 0;
  Clock::time_point opened_ = Clock::now();  // this round; written only while all are here
};

}  // namespace sapwood
