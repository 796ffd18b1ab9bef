// Turns the sizes that a user chose into a mesh, and refuses what cannot run on it.
#pragma once

#include "engine/setup/options.h"
#include "exec/mesh/numa.h"
#include "format/mesh.h"

namespace sapwood {

// The sizes alone, unchecked. Its rank is the last, which is the one that a plan counts.
Mesh mesh_of(const MeshOptions& options);

// The same, or a StartupError.
Mesh choose_mesh(const EngineOptions& options);

// How many ranks each process has.
int host_ranks(const MeshOptions& options);

// For a model that reads each text in one step. Throws a StartupError.
void check_encoder_modes(const Mesh& mesh);

// For each rank of this host, or none. Throws a StartupError.
std::vector<NumaNode> choose_numa_nodes(const MeshOptions& options);

// As BackendOptions::threads.
int choose_rank_threads(const EngineOptions& options);

}  // namespace sapwood
