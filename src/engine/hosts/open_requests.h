// Ends requests without the engine's thread, which may be waiting for a host that has died.
#pragma once

#include <list>
#include <mutex>
#include <string>

#include "engine/requests/generation.h"

namespace sapwood {

// Safe to use from many threads. It must outlive the sinks that it makes.
class OpenRequests {
 public:
  // A sink that passes chunks on to this one, until `fail`.
  ChunkSink watch(ChunkSink sink);

  // Gives each sink that has not had its last chunk one with this failure, and each later sink too.
  void fail(const std::string& reason);

 private:
  void end(ChunkSink& sink) const;

  std::mutex mutex_;
  std::list<ChunkSink> sinks_;  // empty ones have ended
  std::string failure_;
};

}  // namespace sapwood
