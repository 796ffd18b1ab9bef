#include "exec/mesh/barrier.h"

namespace sapwood {

void Barrier::meet() {
  const uint32_t round = round_;
  if (++arrived_ == threads_) {
    arrived_ = 0;
    ++round_;
    round_.notify_all();
    return;
  }
  await_change(round_, round);
}

}  // namespace sapwood
