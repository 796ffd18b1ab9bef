#include "tiers/store/medium.h"

#include <algorithm>

#include "base/log.h"

namespace sapwood::store {

void TroubleLog::report(std::string_view message) {
  const Clock::time_point now = Clock::now();
  Clock::time_point quiet_until = quiet_until_;
  if (now >= quiet_until &&
      quiet_until_.compare_exchange_strong(quiet_until, now + std::chrono::seconds(30))) {
    log_warning("page store: {}", message);
  }
}

void Backoff::failed() {
  constexpr std::chrono::milliseconds kFirstPause(250);
  constexpr int kMaxDoublings = 4;
  if (!paused()) {
    resume_ = Clock::now() + kFirstPause * (1 << std::min(failures_++, kMaxDoublings));
  }
}

}  // namespace sapwood::store
