// Where the ranks of a server are, and the links of those that this process holds.
//
// A crew is the ranks that run one scheduler's plans: an attention group, through all stages. Crews
// are numbered replica after replica, and so are ranks, of which each host holds an equal run.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "exec/mesh/mesh_executor.h"
#include "exec/mesh/network.h"
#include "exec/mesh/numa.h"

namespace sapwood {

// Safe to use from many threads. It must outlive the executors.
class Ranks {
 public:
  // `numa_nodes` has one for each rank of this host, or none. With no network, all ranks are here.
  Ranks(const Mesh& mesh, std::vector<NumaNode> numa_nodes, Network* network);

  // Calls `take` for all ranks of this host at once, before any is loaded.
  void take_gpus(const std::function<GpuPlace(int host_rank, const Seat&)>& take);

  Mesh first_of(int crew) const;
  std::vector<int> hosts_of(int crew) const;  // in order
  std::vector<Seat> seats_here(int crew) const;

  // The crew's ranks on this host, if it has any. The calling thread becomes that of the first.
  std::unique_ptr<Executor> load_here(int crew, const RankRecipe& recipe) const;

 private:
  std::vector<int> ranks_of(int crew) const;
  Seat seat_of(int host_rank) const;

  Mesh mesh_;
  int host_ranks_;
  int first_rank_;  // of this host
  std::vector<NumaNode> numa_nodes_;
  std::vector<std::unique_ptr<Comm>> owned_comms_;
  std::vector<Comm*> comms_;    // by rank of this host
  std::vector<GpuPlace> gpus_;  // likewise, or none
};

}  // namespace sapwood
