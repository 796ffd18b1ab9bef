// Which GPU each rank has, and what links them.
#pragma once

#include "engine/setup/setup.h"

namespace sapwood {

class Network;
class Ranks;

// That of a rank of this process.
int gpu_of(const EngineOptions& options, int host_rank);

// Tells the back ends how they share GPUs and are linked. Throws a StartupError.
void place_on_gpus(const EngineOptions& options, const GpuProbe& probe, ExecutorOptions& executor);

// Gives this host's ranks their GPUs and links, as all hosts must at once. Throws a StartupError.
void link_gpus(const EngineOptions& options, const Setup& setup, Network* network, Ranks& ranks);

}  // namespace sapwood
