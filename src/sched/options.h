// What a user may choose about scheduling.
#pragma once

#include <cstdint>

namespace sapwood {

// The order in which waiting requests are admitted.
enum class SchedulePolicy : uint8_t {
  kFirstCome,       // fcfs
  kLongestPrefix,   // lpm: the longest cached prefix first
  kRandom,          // random
  kHeaviestBranch,  // dfs-weight: depth first through the prefix tree, most wanted branch first
  kLongestOutput,   // lof: the largest max_new_tokens first
};

struct SchedulerOptions {
  SchedulePolicy policy = SchedulePolicy::kFirstCome;
  uint64_t seed = 0;  // of the random policy

  int pipeline_depth = 2;  // steps in flight: 2 plans the next step while one runs
  bool prefix_cache = true;

  // If false, a prompt that does not fit behind other prompts waits for the next step. One that
  // does not fit beside the decoding rows alone is still split.
  bool chunked_prefill = true;

  // Scales the growth that admission expects of running requests. Less admits more, and retracts.
  float conservativeness = 1;
};

}  // namespace sapwood
