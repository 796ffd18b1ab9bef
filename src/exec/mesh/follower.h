// What every host but the first does for a crew: it has no scheduler, and obeys orders.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "exec/mesh/ranks.h"

namespace sapwood {

struct LoadedRanks {
  std::unique_ptr<Executor> executor;
  std::string identity;  // as in WeightsOrigin
};

// Loads the crew's ranks on this host, or throws a StartupError.
using RankLoader = std::function<LoadedRanks(const std::string& source, bool with_cache)>;

// Returns when the first host leaves.
void follow_crew(Network& network, const Ranks& ranks, int crew, const RankLoader& load);

}  // namespace sapwood
