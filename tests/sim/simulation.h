// One seeded life of a server. The seed picks the layout, the limits, the options, the requests,
// and the order in which events reach the scheduler.
#pragma once

#include <cstdint>

namespace sapwood::sim {

// How often the cases worth simulating came up.
struct Coverage {
  int requests = 0;
  int hits = 0;
  int retractions = 0;
  int aborts = 0;
  int flushes = 0;
  int restored_snapshots = 0;
  int requests_at_capacity = 0;
  int host_hits = 0;
  int storage_hits = 0;
  int awaited_backups = 0;
  int failed_loads = 0;
};

// Throws at the first broken rule.
void simulate(uint64_t seed, Coverage& coverage);

}  // namespace sapwood::sim
