// Counts what the server does. metrics_page.cpp writes the counts for Prometheus.
#pragma once

#include <array>
#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "engine/engine.h"

namespace sapwood {

// Figures of the last few seconds.
struct Activity {
  double output_tokens_per_second = 0;
  double cache_hit_rate = 0;  // of prompt tokens
  int64_t retractions = 0;
  int64_t pending_prompt_tokens = 0;  // of the choices that have had no output yet
};

// Safe to use from many threads.
class Metrics {
 public:
  using Clock = std::chrono::steady_clock;

  class Meter;

  Metrics();

  // `endpoint` and `method` must come from the route table, which bounds the number of series.
  void count_response(std::string_view endpoint, std::string_view method, int status);

  // Rises with every chunk from the engine.
  int64_t chunks() const;
  Clock::time_point last_chunk_time() const;
  Activity activity() const;
  Acceptance acceptance() const;  // since the start

  std::string render(std::string_view model_name, const EngineLoad& load,
                     int64_t cache_tokens) const;

 private:
  class Page;

  struct Histogram {
    explicit Histogram(std::span<const double> bounds)
        : bounds(bounds), counts(bounds.size() + 1) {}
    void add(double value, int64_t times = 1);

    std::span<const double> bounds;
    std::vector<int64_t> counts;  // up to each bound from the one before, and last beyond them all
    double sum = 0;
  };

  // Kept apart for streamed replies and whole ones.
  struct Totals {
    Totals();

    int64_t requests = 0;
    int64_t prompt_tokens = 0;
    int64_t output_tokens = 0;
    Histogram first_token_seconds;
    Histogram request_seconds;
  };

  struct Second {
    int64_t number = 0;  // since the clock's epoch
    int64_t output_tokens = 0;
    int64_t prompt_tokens = 0;
    int64_t cached_tokens = 0;
    int64_t retractions = 0;
  };

  Second& second_at(Clock::time_point time);

  mutable std::mutex mutex_;
  int64_t chunks_ = 0;
  Clock::time_point last_chunk_time_;
  int64_t pending_prompt_tokens_ = 0;
  std::array<Second, 5> recent_;  // a ring
  std::array<Totals, 2> totals_;  // by whether streamed
  int64_t cached_tokens_ = 0;
  int64_t host_hit_tokens_ = 0;
  int64_t storage_hit_tokens_ = 0;
  int64_t aborted_requests_ = 0;
  Histogram queue_seconds_;
  Acceptance acceptance_;
  Acceptance recent_acceptance_;
  Histogram token_gap_seconds_;
  Histogram prompt_lengths_;
  Histogram output_lengths_;
  std::map<std::tuple<std::string, std::string, int>, int64_t> responses_;
};

// Follows one choice from its submission to its last chunk. It shares the metrics, because the
// engine may hold it for longer than the server runs.
class Metrics::Meter {
 public:
  // A probe shows that the engine is alive, and counts as nothing else.
  enum class Kind : uint8_t { kWhole, kStreamed, kProbe };

  Meter(std::shared_ptr<Metrics> metrics, Kind kind, int64_t prompt_tokens);
  Meter(const Meter&) = delete;
  Meter& operator=(const Meter&) = delete;
  ~Meter();

  void count(const Chunk& chunk);

 private:
  void count_start(const Chunk& chunk, Totals& totals, Second& second);

  const std::shared_ptr<Metrics> metrics_;
  const Kind kind_;
  const int64_t prompt_tokens_;
  const Clock::time_point submitted_ = Clock::now();
  Clock::time_point last_output_ = submitted_;
  bool has_started_ = false;
  int64_t output_tokens_ = 0;
  int retractions_ = 0;
};

}  // namespace sapwood
