// The Comm of host ranks that are threads of one process, and so can reach each other's tensors.
#pragma once

#include <memory>
#include <vector>

#include "ops/comm.h"

namespace sapwood {

// One end for each rank.
std::vector<std::unique_ptr<Comm>> make_thread_comms(int ranks);

}  // namespace sapwood
