// Sends messages to one place on the device. The queue is ordered, so the device needs a single
// copy. The host has two, and waits only if the device is two messages behind.
#pragma once

#include <string_view>

#include "exec/memory_plan.h"
#include "exec/staging_ring.h"

namespace sapwood {

class Courier {
 public:
  Courier(Backend& backend, MemoryPlan& memory, std::string_view purpose, int64_t bytes)
      : device_(memory.allocate(purpose, round_up(bytes, kWordBytes))),
        staging_(backend, /*buffers=*/2, device_.bytes) {}

  // Where to write the next message.
  Arena open() { return staging_.open().arena(); }

  // Returns where it will lie.
  Arena send(int64_t bytes) {
    staging_.send(device_.buffer.get(), round_up(bytes, kWordBytes));
    return destination();
  }

  Arena destination() const { return device_.arena(); }

 private:
  static constexpr int64_t kWordBytes = 4;

  Allocation device_;
  StagingRing staging_;
};

}  // namespace sapwood
