// The ways in which hosts reach each other. Each returns once all have come, or throws a
// StartupError.
#pragma once

#include <memory>
#include <string>

#include "engine/setup/mesh_options.h"
#include "exec/mesh/transport.h"

namespace sapwood {

// Only a host that knows the secret is let in.
std::unique_ptr<Transport> meet_by_tcp(const HostOptions& options, const std::string& secret);

// The processes that Open MPI's mpirun has started.
std::unique_ptr<Transport> meet_by_mpi();

}  // namespace sapwood
