// Threads for connections, of which the system may refuse one at any time.
#pragma once

#include <future>
#include <system_error>
#include <utility>

#include "base/error.h"

namespace sapwood::peer {

// The future's end waits for the work.
template <class Work>
Result<std::future<void>> start_thread(Work work) {
  try {
    return std::async(std::launch::async, std::move(work));
  } catch (const std::system_error& failure) {
    return invalid("cannot start a thread: {}", failure.code().message());
  }
}

}  // namespace sapwood::peer
