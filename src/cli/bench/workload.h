// The requests of a benchmark, and the loop that sends them and times their tokens.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "cli/bench/target.h"

namespace sapwood::cli::bench {

struct Workload {
  int input_tokens = 128;
  int output_tokens = 128;
  int requests = 16;
  std::optional<int> max_concurrency;
  std::optional<double> requests_per_second;
  double temperature = 0;
  int64_t seed = 0;
};

// All in seconds. A request's clock starts when it is sent, not while it waits for its turn.
struct Timings {
  Clock::time_point first_token;  // of the whole run
  double duration = 0;            // from the first request to the last token
  std::vector<float> to_first_token;
  std::vector<float> between_tokens;  // tokens that come together share their wait equally
  std::vector<float> end_to_end;
};

// Throws a StartupError if any request fails or ends short, since the figures would then be those
// of another workload.
Timings run_workload(const Workload& workload, Target& target);

}  // namespace sapwood::cli::bench
