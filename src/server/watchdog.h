// Ends the process if the engine has work and does none of it, so that a supervisor can restart it.
// Nothing less recovers from a kernel that never returns.
#pragma once

#include <thread>

#include "engine/engine.h"
#include "server/metrics.h"

namespace sapwood {

class Watchdog {
 public:
  // Watches until it is destroyed. A timeout of 0 turns it off.
  Watchdog(const Engine& engine, const Metrics& metrics, double timeout_seconds);

 private:
  std::jthread thread_;
};

// Ends the process unless the result is destroyed in time. It stands in for the watchdog while the
// engine stops, which a kernel that never returns would prevent. A timeout of 0 turns it off.
std::jthread limit_stopping(double timeout_seconds);

}  // namespace sapwood
