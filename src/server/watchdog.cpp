#include "server/watchdog.h"

#include <condition_variable>
#include <utility>

#include "base/fatal.h"

namespace sapwood {
namespace {

// Looks are counted, and not time, so that a process that was suspended is not taken for stuck.
constexpr int kLooksPerTimeout = 8;
constexpr double kUsualStopSeconds = 6;  // a store's last writes may take 5

// What only the engine's own work changes. A long prompt has no output, but it takes pages.
struct Pulse {
  int64_t chunks = 0;
  int running_requests = 0;
  int64_t used_tokens = 0;
  int64_t cached_tokens = 0;

  bool operator==(const Pulse&) const = default;
};

// Returns false if it is asked to stop first.
bool await_next_look(const std::stop_token& stop, double timeout_seconds) {
  const std::chrono::duration<double> interval(timeout_seconds / kLooksPerTimeout);
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any sleep;
  return !sleep.wait_for(lock, stop, interval, [&stop] { return stop.stop_requested(); });
}

void watch(const std::stop_token& stop, const Engine& engine, const Metrics& metrics,
           double timeout_seconds) {
  Pulse last;
  int still_looks = 0;
  while (await_next_look(stop, timeout_seconds)) {
    const EngineLoad load = engine.load();
    const Pulse pulse{metrics.chunks(), load.running_requests, load.used_tokens,
                      load.cached_tokens};
    const bool has_moved = std::exchange(last, pulse) != pulse;
    const bool has_work = load.running_requests + load.waiting_requests > 0 &&
                          load.pause == Pause::kNone && !load.is_released && !load.awaits_pages;
    still_looks = has_work && !has_moved ? still_looks + 1 : 0;
    if (still_looks > kLooksPerTimeout) {
      exit_at_once(format(
          "the engine has made no progress for {} s, with {} requests running and {} waiting (if "
          "one step can take this long, raise --watchdog-timeout)",
          timeout_seconds, load.running_requests, load.waiting_requests));
    }
  }
}

}  // namespace

Watchdog::Watchdog(const Engine& engine, const Metrics& metrics, double timeout_seconds) {
  if (timeout_seconds > 0) {
    thread_ = std::jthread(watch, std::cref(engine), std::cref(metrics), timeout_seconds);
  }
}

std::jthread limit_stopping(double timeout_seconds) {
  if (timeout_seconds <= 0) {
    return {};
  }
  return std::jthread([seconds = timeout_seconds + kUsualStopSeconds](const std::stop_token& stop) {
    for (int look = 0; look < kLooksPerTimeout; ++look) {
      if (!await_next_look(stop, seconds)) {
        return;
      }
    }
    exit_at_once(format("the engine has not stopped within {} s; see --watchdog-timeout", seconds));
  });
}

}  // namespace sapwood
