// Host buffers that carry uploads to the device in turn. The host waits only if the device has yet
// to empty the one whose turn has come.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "exec/memory_plan.h"

namespace sapwood {

class StagingRing {
 public:
  StagingRing(Backend& backend, int buffers, int64_t buffer_bytes)
      : backend_(backend), envelopes_(buffers) {
    for (Envelope& envelope : envelopes_) {
      envelope = {{backend.allocate_staging(buffer_bytes), buffer_bytes}, backend.make_fence()};
    }
  }

  // The buffer to fill next.
  const Allocation& open() {
    Envelope& envelope = envelopes_[sent_ % envelopes_.size()];
    if (sent_ >= envelopes_.size()) {
      envelope.emptied->wait();
    }
    return envelope.staging;
  }

  // Enqueues the upload of its first bytes.
  void send(std::byte* target, int64_t bytes) {
    Envelope& envelope = envelopes_[sent_++ % envelopes_.size()];
    backend_.upload(envelope.staging.buffer.get(), target, bytes);
    envelope.emptied->place();
  }

 private:
  struct Envelope {
    Allocation staging;
    std::unique_ptr<Fence> emptied;
  };

  Backend& backend_;
  std::vector<Envelope> envelopes_;
  size_t sent_ = 0;
};

}  // namespace sapwood
