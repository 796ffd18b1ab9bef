// What a user may choose about ranks and replicas.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "format/mesh.h"

namespace sapwood {

enum class Balancing : uint8_t { kCacheAware, kRoundRobin, kRequests, kTokens, kBootstrapRoom };

enum class GpuLink : uint8_t { kAuto, kNccl, kPeer };

struct HostOptions {
  int hosts = 1;
  int index = 0;
  std::string meeting_address;  // where the first host listens
  double timeout_seconds = 60;  // of silence, after which a rank counts as dead
  std::vector<int> numa_nodes;  // by rank on this host
  bool by_mpi = false;
  int machine_hosts = 1;  // that are known to share this machine
  int machine_index = 0;  // among those
};

struct MeshOptions {
  int tensor_ranks = 1;
  int stages = 1;
  int micro_batch_tokens = 64;  // the fewest in a part of a step that stages work on by itself
  int attention_groups = 1;
  int context_ranks = 1;
  int expert_groups = 1;
  int replicas = 1;
  bool replicas_share_experts = false;  // makes attention groups of them
  ExpertTraffic traffic;
  HostOptions hosts;
  int gpu_step = 1;  // from one rank's GPU to the next one's; 0: all share the first
  GpuLink gpu_link = GpuLink::kAuto;
  Balancing balancing = Balancing::kCacheAware;
};

}  // namespace sapwood
