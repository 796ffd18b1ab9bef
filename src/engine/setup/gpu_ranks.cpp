#include "engine/setup/gpu_ranks.h"

#include <vector>

#include "backend/cuda/links.h"
#include "base/fatal.h"
#include "engine/setup/mesh_setup.h"
#include "exec/mesh/ranks.h"

namespace sapwood {
namespace {

// As long as hosts wait for each other.
constexpr int kStartPatiences = 10;

bool spans_hosts(const MeshOptions& options) {
  return host_ranks(options) % mesh_of(options).replica_ranks() != 0;
}

bool needs_nccl(const MeshOptions& options) {
  if (mesh_of(options).replica_ranks() == 1) {
    return false;
  }
  const bool shares_gpu = options.gpu_step == 0 && host_ranks(options) > 1;
  if (options.gpu_link == GpuLink::kPeer && spans_hosts(options)) {
    throw StartupError("--gpu-link peer needs all ranks of a replica in one process");
  }
  if (shares_gpu && (options.gpu_link == GpuLink::kNccl || spans_hosts(options))) {
    throw StartupError("--gpu-id-step 0 is not supported with {}: NCCL needs a GPU for each rank",
                       spans_hosts(options) ? "a replica on several nodes" : "--gpu-link nccl");
  }
  return options.gpu_link != GpuLink::kPeer && !shares_gpu;
}

cuda::NcclOptions nccl_options(const EngineOptions& options, Network* network) {
  return {
      .deterministic = options.deterministic,
      .is_on_one_host = !spans_hosts(options.mesh),
      .patience = Network::Seconds(kStartPatiences * options.mesh.hosts.timeout_seconds),
      .fail =
          [network](const std::string& reason) {
            network != nullptr ? network->fail(reason) : exit_at_once(reason);
          },
      .is_failing = [network] { return network != nullptr && network->has_failed(); },
  };
}

}  // namespace

// Processes that are known to share a machine take its GPUs in their order.
int gpu_of(const EngineOptions& options, int host_rank) {
  const MeshOptions& mesh = options.mesh;
  const int machine_rank = mesh.hosts.machine_index * host_ranks(mesh) + host_rank;
  return options.device_index + machine_rank * mesh.gpu_step;
}

void place_on_gpus(const EngineOptions& options, const GpuProbe& probe, ExecutorOptions& executor) {
  const MeshOptions& mesh = options.mesh;
  for (int rank = 0; rank < host_ranks(mesh); ++rank) {
    if (const Status usable = probe(gpu_of(options, rank)); !usable) {
      throw StartupError("each rank needs a GPU, but {}; --gpu-id-step 0 puts all ranks on one",
                         usable.error().message);
    }
  }
  BackendOptions& backend = executor.backend;
  backend.device_index = gpu_of(options, 0);
  backend.device_ranks = mesh.gpu_step == 0 ? host_ranks(mesh) * mesh.hosts.machine_hosts : 1;
  backend.links_by_nccl = needs_nccl(mesh);
}

void link_gpus(const EngineOptions& options, const Setup& setup, Network* network, Ranks& ranks) {
  const BackendOptions& backend = setup.executor.backend;
  ranks.take_gpus([&](int host_rank, const Seat& seat) {
    GpuPlace place{.index = gpu_of(options, host_rank)};
    if (backend.links_by_nccl) {
      place.link = cuda::make_nccl_link({seat.mesh, place.index, *seat.comm},
                                        nccl_options(options, network));
    } else if (seat.comm != nullptr) {
      std::vector<int> gpus(seat.mesh.replica_ranks());
      for (int rank = 0; rank < std::ssize(gpus); ++rank) {
        gpus[rank] = gpu_of(options, host_rank - seat.mesh.replica_rank() + rank);
      }
      place.link = cuda::make_peer_link({seat.mesh, place.index, *seat.comm}, gpus);
    }
    place.free_bytes = backend.device_ranks > 1 ? cuda::free_bytes(place.index) : 0;
    return place;
  });
}

}  // namespace sapwood
