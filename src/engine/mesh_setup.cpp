#include "engine/mesh_setup.h"

#include <algorithm>
#include <string_view>

#include "backend/ref/host_limits.h"
#include "base/error.h"

namespace sapwood {

Mesh choose_mesh(const EngineOptions& options, bool on_gpu) {
  const MeshOptions& sizes = options.mesh;
  if (sizes.tensor_ranks % sizes.expert_groups != 0) {
    throw StartupError("--ep-size {} must divide --tp-size {}", sizes.expert_groups,
                       sizes.tensor_ranks);
  }
  const Mesh mesh{.replicas = sizes.replicas,
                  .tensor_ranks = sizes.tensor_ranks,
                  .expert_groups = sizes.expert_groups,
                  .rank = sizes.tensor_ranks - 1};
  const auto refuse_if = [&](bool is_wanted, std::string_view what) {
    if (is_wanted && mesh.devices() > 1) {
      throw StartupError("--{}-size above 1 is not supported with {}",
                         mesh.is_divided() ? "tp" : "dp", what);
    }
  };
  refuse_if(on_gpu, "a GPU; pass --device cpu");
  refuse_if(options.adapters.any(), "--enable-lora");
  refuse_if(options.tiers.peer.role != Handoff::kNone, "--disaggregation-mode");
  refuse_if(options.tiers.enabled, "--enable-hierarchical-cache");
  refuse_if(mesh.is_divided() && options.speculation.algorithm != DraftAlgorithm::kNone,
            "--speculative-algorithm");
  refuse_if(mesh.replicas > 1 && sizes.balancing == Balancing::kBootstrapRoom,
            "--load-balance-method follow_bootstrap_room");
  return mesh;
}

int choose_rank_threads(const EngineOptions& options) {
  const int devices = options.mesh.replicas * options.mesh.tensor_ranks;
  return options.threads > 0 || devices == 1 ? options.threads
                                             : std::max(ref::usable_cores() / devices, 1);
}

}  // namespace sapwood
