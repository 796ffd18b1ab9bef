// Moves cache pages between the first host's memory and a rank on another host, beside the steps.
//
// Each such rank has a lane for either way. The first host sends batches of copies down a lane,
// with their bytes if they go to the device. The other answers each batch, with its bytes if they
// come from there. An empty message closes the lane, and is answered too.
#pragma once

#include <cstdint>
#include <memory>
#include <thread>

#include "exec/mesh/network.h"
#include "ops/device_cache.h"

namespace sapwood {

struct PageLane {
  int32_t crew = 0;
  int32_t rank = 0;  // among the crew's on the other host
  CopyWay way = CopyWay::kToHost;
  CopyMethod method = CopyMethod::kDirect;
};

// The first host's end. It must be gone before the rank's cache is.
std::unique_ptr<CopyQueue> make_remote_queue(Network& network, int host, const PageLane& lane);

// The other end: a thread that runs until the lane is closed, or the first host leaves.
std::jthread serve_lane(Network& network, const PageLane& lane, const DeviceCache& cache);

}  // namespace sapwood
