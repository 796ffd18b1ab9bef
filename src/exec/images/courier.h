// Sends messages to one place on the device. The queue is ordered, so the device needs a single
// copy. The host has two, and waits only if the device is two messages behind.
#pragma once

#include <array>
#include <memory>
#include <string_view>

#include "exec/memory_plan.h"

namespace sapwood {

class Courier {
 public:
  Courier(Backend& backend, MemoryPlan& memory, std::string_view purpose, int64_t bytes)
      : backend_(backend), device_(memory.allocate(purpose, round_up(bytes, kWordBytes))) {
    for (Envelope& envelope : envelopes_) {
      envelope = {{backend.allocate_staging(device_.bytes), device_.bytes}, backend.make_fence()};
    }
  }

  // Where to write the next message.
  Arena open() {
    Envelope& envelope = envelopes_[sent_ % envelopes_.size()];
    if (sent_ >= envelopes_.size()) {
      envelope.fence->wait();
    }
    return envelope.staging.arena();
  }

  // Returns where it will lie.
  Arena send(int64_t bytes) {
    Envelope& envelope = envelopes_[sent_++ % envelopes_.size()];
    backend_.upload(envelope.staging.buffer.get(), device_.buffer.get(),
                    round_up(bytes, kWordBytes));
    envelope.fence->place();
    return destination();
  }

  Arena destination() const { return device_.arena(); }

 private:
  static constexpr int64_t kWordBytes = 4;

  struct Envelope {
    Allocation staging;
    std::unique_ptr<Fence> fence;
  };

  Backend& backend_;
  Allocation device_;
  std::array<Envelope, 2> envelopes_;
  size_t sent_ = 0;
};

}  // namespace sapwood
