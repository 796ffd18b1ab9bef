// The first host's view of a crew that has ranks on other hosts: one executor for all of them.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "exec/mesh/ranks.h"

namespace sapwood {

// How each host finds the weights, and makes sure that they are the same.
struct WeightsOrigin {
  std::string source;
  std::function<std::string()> identity;  // may take as long as loading
  int serial = 0;                         // no other executor of the crew has it
};

// As Executor::load. The crew's other hosts must be in `follow_crew`.
std::unique_ptr<Executor> lead_crew(Network& network, const Ranks& ranks, int crew,
                                    const RankRecipe& recipe, const WeightsOrigin& origin);

}  // namespace sapwood
