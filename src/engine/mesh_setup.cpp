#include "engine/mesh_setup.h"

#include <algorithm>
#include <string_view>

#include "backend/ref/host_limits.h"
#include "base/error.h"

namespace sapwood {
namespace {

void require_divisor(std::string_view flag, int size, int tensor_ranks) {
  if (tensor_ranks % size != 0) {
    throw StartupError("{} {} must divide --tp-size {}", flag, size, tensor_ranks);
  }
}

void refuse_if(bool is_wanted, std::string_view what) {
  if (is_wanted) {
    throw StartupError("{} is not supported", what);
  }
}

void check_experts(const MeshOptions& options, const Mesh& mesh) {
  require_divisor("--ep-size", mesh.expert_groups, mesh.tensor_ranks);
  require_divisor("--attn-dp-size", mesh.attention_groups, mesh.tensor_ranks);
  refuse_if(mesh.attention_groups > 1, "--attn-dp-size above 1");
  refuse_if(options.traffic.dispatch != Dispatch::kGather, "--moe-a2a-backend deepep");
  refuse_if(options.traffic.overlaps_two_batches, "--enable-two-batch-overlap");
}

void check_stages(const Mesh& mesh) {
  require_divisor("--dcp-size", mesh.context_ranks, mesh.tensor_ranks);
  refuse_if(mesh.stages > 1, "--pp-size above 1");
  refuse_if(mesh.context_ranks > 1, "--dcp-size above 1");
}

void check_hosts(const HostOptions& hosts) {
  refuse_if(hosts.hosts > 1 || hosts.index > 0, "--nnodes above 1");
  refuse_if(!hosts.numa_nodes.empty(), "--numa-node");
}

void refuse_with_ranks(const Mesh& mesh, bool is_wanted, std::string_view what) {
  if (is_wanted && mesh.devices() > 1) {
    const char* size = mesh.is_divided() ? "tp" : mesh.stages > 1 ? "pp" : "dp";
    throw StartupError("--{}-size above 1 is not supported with {}", size, what);
  }
}

void check_tiers(const EngineOptions& options, const Mesh& mesh) {
  refuse_with_ranks(mesh, options.tiers.peer.role != Handoff::kNone, "--disaggregation-mode");
  refuse_with_ranks(mesh, options.tiers.enabled, "--enable-hierarchical-cache");
  refuse_with_ranks(mesh, mesh.replicas > 1 && options.mesh.balancing == Balancing::kBootstrapRoom,
                    "--load-balance-method follow_bootstrap_room");
}

void check_features(const EngineOptions& options, const Mesh& mesh) {
  refuse_with_ranks(mesh, options.adapters.any(), "--enable-lora");
  refuse_with_ranks(
      mesh, mesh.replica_ranks() > 1 && options.speculation.algorithm != DraftAlgorithm::kNone,
      "--speculative-algorithm");
}

}  // namespace

Mesh mesh_of(const MeshOptions& options) {
  const bool shares = options.replicas_share_experts && options.replicas > 1;
  if (shares && options.attention_groups != 1 && options.attention_groups != options.replicas) {
    throw StartupError("--enable-dp-attention with --dp-size {} contradicts --attn-dp-size {}",
                       options.replicas, options.attention_groups);
  }
  const Mesh mesh{.replicas = shares ? 1 : options.replicas,
                  .stages = options.stages,
                  .tensor_ranks = options.tensor_ranks,
                  .attention_groups = shares ? options.replicas : options.attention_groups,
                  .context_ranks = options.context_ranks,
                  .expert_groups = options.expert_groups,
                  .traffic = options.traffic};
  return mesh.at(mesh.replica_ranks() - 1);
}

Mesh choose_mesh(const EngineOptions& options, bool on_gpu) {
  const Mesh mesh = mesh_of(options.mesh);
  refuse_with_ranks(mesh, on_gpu, "a GPU; pass --device cpu");
  check_experts(options.mesh, mesh);
  check_stages(mesh);
  check_hosts(options.mesh.hosts);
  check_tiers(options, mesh);
  check_features(options, mesh);
  return mesh;
}

int choose_rank_threads(const EngineOptions& options) {
  const int devices = mesh_of(options.mesh).devices();
  return options.threads > 0 || devices == 1 ? options.threads
                                             : std::max(ref::usable_cores() / devices, 1);
}

}  // namespace sapwood
