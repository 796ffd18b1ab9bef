// What a user may choose about scheduling.
#pragma once

#include <cstdint>
#include <vector>

namespace sapwood {

// The order in which waiting requests are admitted.
enum class SchedulePolicy : uint8_t {
  kFirstCome,       // fcfs
  kLongestPrefix,   // lpm: the longest cached prefix first
  kRandom,          // random
  kHeaviestBranch,  // dfs-weight: depth first through the prefix tree, most wanted branch first
  kLongestOutput,   // lof: the largest max_new_tokens first
};

// When a page on the device is copied to the host, and from there to storage.
enum class WritePolicy : uint8_t {
  kWriteThrough,           // as soon as it is computed
  kWriteThroughSelective,  // when a second request uses it
  kWriteBack,              // when it is evicted
};

// How long a request waits for its prefix to come from storage.
enum class PrefetchPolicy : uint8_t { kBestEffort, kWaitComplete, kTimeout };

struct StoragePolicy {
  PrefetchPolicy prefetch = PrefetchPolicy::kTimeout;
  int threshold_tokens = 256;  // fewer than this are computed, not fetched
  double timeout_seconds = 1;
  double timeout_seconds_per_ki_token = 0.25;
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

  std::vector<int> host_pages{};  // for each cache group; empty: there is no host tier
  WritePolicy write_policy = WritePolicy::kWriteThrough;

  int max_adapters = 0;  // different ones among the running requests; 0: any number
};

}  // namespace sapwood
