// Times ops as a captured graph, so that launching them costs what it does in a real step.
#pragma once

#include <chrono>
#include <functional>

#include "ops/backend.h"

namespace sapwood {

// The mean over replays that last about 30 ms, after one to warm up.
inline double replay_seconds(Backend& backend, const std::function<void()>& enqueue) {
  const auto replay = backend.capture(enqueue);
  const auto fence = backend.make_fence();
  const auto seconds_each = [&](int replays) {
    const auto start = std::chrono::steady_clock::now();
    for (int count = 0; count < replays; ++count) {
      replay();
    }
    fence->place();
    fence->wait();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    return elapsed.count() / replays;
  };
  seconds_each(1);
  return seconds_each(1 + static_cast<int>(0.03 / seconds_each(1)));
}

}  // namespace sapwood
