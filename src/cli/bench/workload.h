// The requests of a benchmark, and the loop that sends them and times their tokens.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "cli/bench/target.h"

namespace sapwood::cli::bench {

// Each prompt opens a conversation. A later turn resends the last one and its reply, followed by
// `input_tokens` new ones.
struct Workload {
  int input_tokens = 128;
  int output_tokens = 128;
  int requests = 16;  // in each turn
  int turns = 1;
  std::optional<int> max_concurrency;
  std::optional<double> requests_per_second;
  double temperature = 0;
  int64_t seed = 0;

  int64_t total_requests() const { return int64_t{requests} * turns; }
  int64_t prompt_tokens(int turn) const {
    return input_tokens + turn * (int64_t{input_tokens} + output_tokens);
  }
};

// All in seconds. A request's clock starts when it is sent, not while it waits for its turn.
struct Timings {
  Clock::time_point first_token;  // of the whole run
  double duration = 0;            // from the first request to the last token
  std::vector<float> to_first_token;
  std::vector<float> between_tokens;  // tokens that come together share their wait equally
  std::vector<float> end_to_end;

  struct Turn {
    std::vector<float> to_first_token;
    int64_t cached_tokens = 0;
  };
  std::vector<Turn> turns;  // empty if there is only one
};

// Throws a StartupError if any request fails or ends short, since the figures would then be those
// of another workload.
Timings run_workload(const Workload& workload, Target& target);

}  // namespace sapwood::cli::bench
