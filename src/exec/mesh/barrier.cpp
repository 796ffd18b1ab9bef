#include "exec/mesh/barrier.h"

#include <algorithm>

namespace sapwood {
namespace {

constexpr std::chrono::milliseconds kMostWakefulTime(50);

}  // namespace

// A lag grows with the work before it. A rank that sleeps through one starts late, and so makes the
// others wait and sleep in turn.
void Barrier::meet() {
  const uint32_t round = round_;
  const Clock::time_point now = Clock::now();
  const Clock::duration worked = now - opened_;
  if (++arrived_ == threads_) {
    arrived_ = 0;
    opened_ = now;
    ++round_;
    round_.notify_all();
    return;
  }
  await_change(round_, round, std::min<Clock::duration>(worked, kMostWakefulTime));
}

}  // namespace sapwood
