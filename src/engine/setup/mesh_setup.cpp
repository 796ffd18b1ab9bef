#include "engine/setup/mesh_setup.h"

#include <algorithm>
#include <initializer_list>
#include <string_view>
#include <thread>

#include "backend/ref/host_limits.h"
#include "base/error.h"
#include "engine/setup/expert_setup.h"

namespace sapwood {
namespace {

void require_divisor(std::string_view flag, int size, int tensor_ranks) {
  if (tensor_ranks % size != 0) {
    throw StartupError("{} {} must divide --tp-size {}", flag, size, tensor_ranks);
  }
}

void check_experts(const EngineOptions& options, const Mesh& mesh) {
  require_divisor("--ep-size", mesh.expert_groups, mesh.tensor_ranks);
  require_divisor("--attn-dp-size", mesh.attention_groups, mesh.tensor_ranks);
  check_traffic(options, mesh);
}

void check_stripes(const EngineOptions& options, const Mesh& mesh) {
  require_divisor("--dcp-size", mesh.context_ranks, mesh.tensor_ranks);
  if (mesh.attention_ranks() % mesh.context_ranks != 0) {
    throw StartupError("--dcp-size {} must divide the {} ranks of an attention group",
                       mesh.context_ranks, mesh.attention_ranks());
  }
  if (options.page_tokens % mesh.context_ranks != 0) {
    throw StartupError("--dcp-size {} must divide --page-size {}", mesh.context_ranks,
                       options.page_tokens);
  }
}

void check_hosts(const MeshOptions& options, const Mesh& mesh) {
  const HostOptions& hosts = options.hosts;
  if (hosts.index >= hosts.hosts) {
    throw StartupError("--node-rank {} must be below --nnodes {}", hosts.index, hosts.hosts);
  }
  if (mesh.devices() % hosts.hosts != 0) {
    throw StartupError("{} {} must divide the {} ranks of --tp-size, --pp-size and --dp-size",
                       hosts.by_mpi ? "mpirun's -n" : "--nnodes", hosts.hosts, mesh.devices());
  }
  const int ranks = host_ranks(options);
  if (!hosts.numa_nodes.empty() && std::ssize(hosts.numa_nodes) != ranks) {
    throw StartupError("--numa-node must name a node for each of this process's {} ranks", ranks);
  }
}

// A way to divide the work, and the flag that turns it on.
struct Mode {
  bool is_on = false;
  std::string_view name;
};

void refuse(std::initializer_list<Mode> modes, std::string_view feature) {
  if (const Mode* mode = std::ranges::find_if(modes, &Mode::is_on); mode != modes.end()) {
    throw StartupError("{} is not supported with {}", mode->name, feature);
  }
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
                  .expert_groups = choose_expert_groups(options),
                  .traffic = options.traffic};
  return mesh.at(mesh.replica_ranks() - 1);
}

Mesh choose_mesh(const EngineOptions& options) {
  const Mesh mesh = mesh_of(options.mesh);
  check_experts(options, mesh);
  check_stripes(options, mesh);
  check_hosts(options.mesh, mesh);
  return mesh;
}

int host_ranks(const MeshOptions& options) {
  return mesh_of(options).devices() / options.hosts.hosts;
}

void check_encoder_modes(const Mesh& mesh) {
  refuse({{mesh.stages > 1, "--pp-size above 1"},
          {mesh.context_ranks > 1, "--dcp-size above 1"},
          {mesh.attention_groups > 1, "--attn-dp-size above 1"},
          {mesh.traffic.overlaps_two_batches, "--enable-two-batch-overlap"}},
         "an encoder; use --tp-size or --dp-size");
}

std::vector<NumaNode> choose_numa_nodes(const MeshOptions& options) {
  const std::vector<int>& numbers = options.hosts.numa_nodes;
  return std::vector<NumaNode>(numbers.begin(), numbers.end());
}

int choose_rank_threads(const EngineOptions& options) {
  const HostOptions& hosts = options.mesh.hosts;
  const int devices = mesh_of(options.mesh).devices();
  if (options.threads > 0 || (devices == 1 && hosts.numa_nodes.empty())) {
    return options.threads;
  }
  // Hosts that share a machine may or may not have been given cores of their own.
  const int ranks = host_ranks(options.mesh);
  const auto machine_cores = static_cast<int>(std::thread::hardware_concurrency());
  int64_t threads = std::min(ref::usable_cores(), machine_cores / hosts.machine_hosts) / ranks;
  for (const int node : hosts.numa_nodes) {
    threads = std::min<int64_t>(
        threads, std::ssize(NumaNode(node).cores()) / std::ranges::count(hosts.numa_nodes, node));
  }
  return static_cast<int>(std::max<int64_t>(threads, 1));
}

}  // namespace sapwood
