// What attention groups and the traffic to experts need of the other options.
#pragma once

#include "engine/setup/options.h"
#include "format/mesh.h"

namespace sapwood {

// In place of a number of expert groups: as many as a stage has ranks.
inline constexpr int kGroupForEachRank = 0;

// All-to-all dispatch gives each rank whole experts, unless the user chose otherwise.
int choose_expert_groups(const MeshOptions& options);

// Throws a StartupError for what cannot run.
void check_traffic(const EngineOptions& options, const Mesh& mesh);

}  // namespace sapwood
