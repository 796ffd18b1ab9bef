// Where a fixed number of threads wait for each other, again and again, often microseconds apart.
#pragma once

#include <emmintrin.h>

#include <atomic>
#include <chrono>
#include <cstdint>

namespace sapwood {

// As `value.wait(old)`, but it spins for longer than one rank usually lags behind another, and than
// the gap between two steps.
template <class T>
void await_change(const std::atomic<T>& value, typename std::atomic<T>::value_type old) {
  constexpr std::chrono::microseconds kSpinTime(200);
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  for (int spins = 1; value == old; ++spins) {
    _mm_pause();
    if (spins % 64 == 0 && std::chrono::steady_clock::now() > deadline) {
      value.wait(old);
    }
  }
}

class Barrier {
 public:
  explicit Barrier(int threads) : threads_(threads) {}

  // Spins for a moment, and then sleeps. All see afterwards what any wrote before.
  void meet();

 private:
  const int threads_;
  alignas(64) std::atomic<int> arrived_ = 0;
  alignas(64) std::atomic<uint32_t> round_ = 0;
};

}  // namespace sapwood
