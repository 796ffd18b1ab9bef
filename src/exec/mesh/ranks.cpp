#include "exec/mesh/ranks.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "exec/mesh/network_comm.h"
#include "exec/mesh/rank_threads.h"
#include "exec/mesh/thread_comm.h"

namespace sapwood {

Ranks::Ranks(const Mesh& mesh, std::vector<NumaNode> numa_nodes, Network* network)
    : mesh_(mesh),
      host_ranks_(mesh.devices() / (network != nullptr ? network->hosts() : 1)),
      first_rank_(network != nullptr ? network->index() * host_ranks_ : 0),
      numa_nodes_(std::move(numa_nodes)),
      comms_(host_ranks_) {
  const int size = mesh.replica_ranks();
  for (int first = 0; first < mesh.devices() && size > 1; first += size) {
    const ReplicaPlace place{first, host_ranks_};
    std::vector<std::unique_ptr<Comm>> threads = make_thread_comms(size);
    for (int rank = 0; rank < size; ++rank) {
      const int own = first + rank - first_rank_;
      if (own < 0 || own >= host_ranks_) {
        continue;
      }
      Comm& end = *owned_comms_.emplace_back(std::move(threads[rank]));
      if (!place.is_on_one_host({.size = size})) {
        owned_comms_.push_back(make_network_comm(*network, place, mesh.at(rank), end));
      }
      comms_[own] = owned_comms_.back().get();
    }
  }
}

void Ranks::take_gpus(const std::function<GpuPlace(int host_rank, const Seat&)>& take) {
  std::vector<GpuPlace> gpus(host_ranks_);
  RankThreads(host_ranks_).run([&](int rank) { gpus[rank] = take(rank, seat_of(rank)); });
  gpus_ = std::move(gpus);
}

Seat Ranks::seat_of(int host_rank) const {
  return {mesh_.at((first_rank_ + host_rank) % mesh_.replica_ranks()), comms_[host_rank],
          numa_nodes_.empty() ? nullptr : &numa_nodes_[host_rank],
          gpus_.empty() ? nullptr : &gpus_[host_rank]};
}

std::vector<int> Ranks::ranks_of(int crew) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < mesh_.replica_ranks(); ++rank) {
    if (mesh_.at(rank).among_attention_groups().index == crew % mesh_.attention_groups) {
      ranks.push_back(crew / mesh_.attention_groups * mesh_.replica_ranks() + rank);
    }
  }
  return ranks;
}

Mesh Ranks::first_of(int crew) const {
  return mesh_.at(ranks_of(crew).front() % mesh_.replica_ranks());
}

std::vector<int> Ranks::hosts_of(int crew) const {
  std::vector<int> hosts;
  for (const int rank : ranks_of(crew)) {
    if (hosts.empty() || hosts.back() != rank / host_ranks_) {
      hosts.push_back(rank / host_ranks_);
    }
  }
  return hosts;
}

std::vector<Seat> Ranks::seats_here(int crew) const {
  std::vector<Seat> seats;
  for (const int rank : ranks_of(crew)) {
    if (const int own = rank - first_rank_; own >= 0 && own < host_ranks_) {
      seats.push_back(seat_of(own));
    }
  }
  return seats;
}

std::unique_ptr<Executor> Ranks::load_here(int crew, const RankRecipe& recipe) const {
  const std::vector<Seat> seats = seats_here(crew);
  return seats.empty() ? nullptr : load_ranks(seats, recipe);
}

}  // namespace sapwood
