// The Comm of host ranks that are in several processes. It gives the same bits as that of threads.
#pragma once

#include <memory>

#include "exec/mesh/network.h"
#include "ops/comm.h"

namespace sapwood {

// Where a replica's ranks are. Hosts hold equal runs of the server's ranks, replica after replica.
struct ReplicaPlace {
  int first_rank = 0;  // of the server
  int host_ranks = 1;

  int host_of(int replica_rank) const { return (first_rank + replica_rank) / host_ranks; }
  bool is_on_one_host(Team team) const {
    return host_of(team.first) == host_of(team.rank_at(team.size - 1));
  }
};

// `threads` is the rank's end of a thread Comm, which serves the teams that lie within this host.
std::unique_ptr<Comm> make_network_comm(Network& network, ReplicaPlace place, const Mesh& mesh,
                                        Comm& threads);

}  // namespace sapwood
