// Outlasts the hub's passing failures.
#pragma once

#include <chrono>
#include <thread>

#include "checkpoint/hub/http.h"

namespace sapwood::hub {

// Returns what `attempt` does, trying it up to five times over about four seconds.
auto with_retries(const auto& attempt) {
  using namespace std::chrono_literals;
  for (auto pause = 250ms; pause <= 2s; pause *= 2) {
    try {
      return attempt();
    } catch (const HubError& error) {
      if (!error.may_pass()) {
        throw;
      }
    }
    std::this_thread::sleep_for(pause);
  }
  return attempt();
}

}  // namespace sapwood::hub
