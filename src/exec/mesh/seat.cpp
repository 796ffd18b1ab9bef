#include "exec/mesh/seat.h"

#include "exec/mesh/numa.h"
#include "exec/mesh/rank_threads.h"

namespace sapwood {

// The back end's threads are on the node too, since this one starts them.
std::unique_ptr<Backend> Seat::take(const BackendFactory& make_backend,
                                    BackendOptions options) const {
  if (numa_node != nullptr) {
    numa_node->enter();
  }
  if (gpu != nullptr) {
    options.device_index = gpu->index;
    options.device_free_bytes = gpu->free_bytes;
  }
  return make_backend(options);
}

ExecutorOptions Seat::complete(ExecutorOptions options, Backend& backend) const {
  options.mesh = mesh;
  options.comm = gpu != nullptr && gpu->link ? &gpu->link->bind(backend) : comm;
  return options;
}

std::vector<std::unique_ptr<Backend>> take_seats(std::span<const Seat> seats, RankThreads& threads,
                                                 const BackendFactory& make_backend,
                                                 const BackendOptions& options) {
  std::vector<std::unique_ptr<Backend>> backends(seats.size());
  threads.run([&](int rank) { backends[rank] = seats[rank].take(make_backend, options); });
  return backends;
}

}  // namespace sapwood
