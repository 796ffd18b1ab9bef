#include "engine/hosts/open_requests.h"

#include <memory>
#include <utility>

#include "base/strings.h"

namespace sapwood {

ChunkSink OpenRequests::watch(ChunkSink sink) {
  const std::scoped_lock lock(mutex_);
  const auto place = sinks_.insert(sinks_.end(), std::move(sink));
  if (!failure_.empty()) {
    end(*place);
  }
  const std::shared_ptr<ChunkSink> entry(&*place, [this, place](ChunkSink* /*entry*/) {
    const std::scoped_lock again(mutex_);
    sinks_.erase(place);
  });
  return [this, entry](Chunk chunk) {
    const std::scoped_lock again(mutex_);
    const bool is_last = chunk.finish.has_value();
    if (*entry) {
      (*entry)(std::move(chunk));
    }
    if (is_last) {
      *entry = nullptr;
    }
  };
}

void OpenRequests::fail(const std::string& reason) {
  const std::scoped_lock lock(mutex_);
  failure_ = format("the server cannot go on: {}", reason);
  for (ChunkSink& sink : sinks_) {
    end(sink);
  }
}

void OpenRequests::end(ChunkSink& sink) const {
  if (sink) {
    std::exchange(sink,
                  nullptr)({.finish = Finish{.reason = FinishReason::kAbort, .failure = failure_}});
  }
}

}  // namespace sapwood
