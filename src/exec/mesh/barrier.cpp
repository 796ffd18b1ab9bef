#include "exec/mesh/barrier.h"

#include <emmintrin.h>

#include <chrono>

namespace sapwood {
namespace {

// Outlasts the usual lag of one rank behind another, and the gap between two steps.
constexpr std::chrono::microseconds kSpinTime(200);

}  // namespace

void Barrier::meet() {
  const uint32_t round = round_;
  if (++arrived_ == threads_) {
    arrived_ = 0;
    ++round_;
    round_.notify_all();
    return;
  }
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  for (int spins = 1; round_ == round; ++spins) {
    _mm_pause();
    if (spins % 64 == 0 && std::chrono::steady_clock::now() > deadline) {
      round_.wait(round);
    }
  }
}

}  // namespace sapwood
