// Runs the simulation over many seeds. SAPWOOD_SIM_SEEDS=FIRST:COUNT picks others.
#include "sim/simulation.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <string>

namespace sapwood::sim {
namespace {

// A broken invariant of the scheduler aborts, so a signal handler has to name the seed.
std::string current_seed;

void name_seed(int /*signal*/) {
  [[maybe_unused]] const auto bytes =
      write(STDERR_FILENO, current_seed.data(), current_seed.size());
}

TEST(Simulation, EverySeedKeepsEveryRule) {
  const char* chosen = std::getenv("SAPWOOD_SIM_SEEDS");
  const std::string range = chosen != nullptr ? chosen : "0:1000";
  const uint64_t first = std::stoull(range);
  const uint64_t count = std::stoull(range.substr(range.find(':') + 1));
  Coverage coverage;
  std::signal(SIGABRT, name_seed);
  for (uint64_t seed = first; seed < first + count && !HasFailure(); ++seed) {
    current_seed = "repeat with SAPWOOD_SIM_SEEDS=" + std::to_string(seed) + ":1\n";
    EXPECT_NO_THROW(simulate(seed, coverage)) << current_seed;
  }
  std::signal(SIGABRT, SIG_DFL);

  if (chosen == nullptr && !HasFailure()) {
    const int one_percent = coverage.requests / 100;
    EXPECT_GT(coverage.hits, 10 * one_percent);
    EXPECT_GT(coverage.requests_at_capacity, 10 * one_percent);
    EXPECT_GT(coverage.retractions, 2 * one_percent);
    EXPECT_GT(coverage.aborts, one_percent);
    EXPECT_GT(coverage.flushes, one_percent);
    EXPECT_GT(coverage.restored_snapshots, one_percent);
    EXPECT_GT(coverage.host_hits, one_percent / 2);
    EXPECT_GT(coverage.storage_hits, one_percent / 2);
    EXPECT_GT(coverage.awaited_backups, one_percent);
    EXPECT_GT(coverage.failed_loads, one_percent / 10);
  }
}

}  // namespace
}  // namespace sapwood::sim
