// What sets one rank apart from the others: its place in the mesh, its device and its link.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "exec/executor.h"
#include "ops/link.h"

namespace sapwood {

class NumaNode;
class RankThreads;

using BackendFactory = std::function<std::unique_ptr<Backend>(const BackendOptions&)>;

struct GpuPlace {
  int index = 0;
  int64_t free_bytes = 0;        // as BackendOptions::device_free_bytes
  std::unique_ptr<Link> link{};  // null if the replica is one rank
};

struct Seat {
  // Moves the calling thread to the rank's NUMA node, and makes its back end.
  std::unique_ptr<Backend> take(const BackendFactory& make_backend, BackendOptions options) const;
  // Adds the rank's place and link to the options of all.
  ExecutorOptions complete(ExecutorOptions options, Backend& backend) const;

  Mesh mesh;
  Comm* comm = nullptr;  // for host memory
  const NumaNode* numa_node = nullptr;
  const GpuPlace* gpu = nullptr;
};

// Has each thread take its seat. A back end notes how much memory is free when it is made, so all
// are made before any rank is loaded.
std::vector<std::unique_ptr<Backend>> take_seats(std::span<const Seat> seats, RankThreads& threads,
                                                 const BackendFactory& make_backend,
                                                 const BackendOptions& options);

}  // namespace sapwood
