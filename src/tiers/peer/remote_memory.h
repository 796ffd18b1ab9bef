// Lets a decode server read a prefill server's host pool, through NIXL's plug-in for UCX.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "tiers/store/descriptor.h"
#include "tiers/store/nixl_agent.h"

namespace sapwood::peer {

// The prefill side. A thread of NIXL's serves the reads.
class ExposedPool {
 public:
  // Throws a StartupError.
  ExposedPool(const std::string& library, std::span<std::byte> pool);

  // What a reader needs in order to reach it.
  const std::string& metadata() const { return metadata_; }

 private:
  std::unique_ptr<nixl::Agent> agent_;
  nixl::Agent::Handle registration_;
  std::string metadata_;
};

// The decode side, for many threads. Only ending an agent stops a read that has stalled, so it has
// an agent for each exposed pool, and one's trouble leaves the others alone.
class PoolReader {
 public:
  struct Reads {
    // Both lists have the same bytes in all, however they are cut.
    void add(store::Ranges targets, std::span<const nixl::Extent> sources);

    nixl::Extents local;
    nixl::Extents remote;
    int64_t bytes = 0;
  };

  // Throws a StartupError.
  PoolReader(std::string library, std::span<std::byte> pool);

  // Once it has returned, nothing touches the targets.
  Status read(const std::string& metadata, const Reads& reads);

 private:
  class Route;

  std::shared_ptr<Route> route_to(const std::string& metadata);

  std::string library_;
  std::span<std::byte> pool_;
  std::mutex mutex_;
  std::shared_ptr<Route> spare_;                          // opened at start-up, for the first peer
  std::map<std::string, std::shared_ptr<Route>> routes_;  // by metadata
};

}  // namespace sapwood::peer
