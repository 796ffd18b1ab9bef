// One of several processes that serve a model together. The first runs the engine, and the others
// only compute. Once they have met, any failure of one is logged by all, and all exit.
#pragma once

#include <functional>
#include <memory>

#include "engine/engine.h"
#include "engine/setup/options.h"

namespace sapwood {

// Takes the number of hosts and this one's place from mpirun, unless flags give them.
HostOptions find_hosts(HostOptions options);

class Hosts {
 public:
  // Waits for the others. Throws a StartupError.
  static std::unique_ptr<Hosts> join(const EngineOptions& options);

  // Waits until all are leaving.
  virtual ~Hosts() = default;

  // For the first. The engine must end before this does.
  virtual std::unique_ptr<Engine> lead() = 0;

  // For the others. Returns when the first leaves.
  virtual void follow(const std::function<void()>& on_loaded) = 0;
};

}  // namespace sapwood
