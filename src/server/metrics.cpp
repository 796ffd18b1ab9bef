#include "server/metrics.h"

#include <algorithm>
#include <utility>

namespace sapwood {
namespace {

constexpr double kSecondsBounds[] = {0.001, 0.002, 0.004, 0.006, 0.008, 0.01, 0.015, 0.02, 0.03,
                                     0.04,  0.06,  0.08,  0.1,   0.2,   0.4,  0.6,   0.8,  1,
                                     2,     4,     6,     8,     10,    20,   40,    60,   80,
                                     100,   200,   400,   600,   1200,  2400};
constexpr double kLengthBounds[] = {10,   30,   100,   300,   500,   1000,  2000,   3000,
                                    5000, 8000, 12000, 20000, 35000, 66000, 132000, 1e6};

double seconds(Metrics::Clock::duration duration) {
  return std::chrono::duration<double>(duration).count();
}

}  // namespace

void Metrics::Histogram::add(double value, int64_t times) {
  counts[std::ranges::lower_bound(bounds, value) - bounds.begin()] += times;
  sum += value * times;
}

Metrics::Totals::Totals() : first_token_seconds(kSecondsBounds), request_seconds(kSecondsBounds) {}

Metrics::Metrics()
    : queue_seconds_(kSecondsBounds),
      token_gap_seconds_(kSecondsBounds),
      prompt_lengths_(kLengthBounds),
      output_lengths_(kLengthBounds) {}

void Metrics::count_response(std::string_view endpoint, std::string_view method, int status) {
  const std::lock_guard lock(mutex_);
  ++responses_[{std::string(endpoint), std::string(method), status}];
}

int64_t Metrics::chunks() const {
  const std::lock_guard lock(mutex_);
  return chunks_;
}

Metrics::Clock::time_point Metrics::last_chunk_time() const {
  const std::lock_guard lock(mutex_);
  return last_chunk_time_;
}

Acceptance Metrics::acceptance() const {
  const std::lock_guard lock(mutex_);
  return acceptance_;
}

Activity Metrics::activity() const {
  const std::lock_guard lock(mutex_);
  const double now = seconds(Clock::now().time_since_epoch());
  const int64_t oldest = static_cast<int64_t>(now) - std::ssize(recent_) + 1;
  Second sum;
  for (const Second& second : recent_) {
    if (second.number >= oldest) {
      sum.output_tokens += second.output_tokens;
      sum.prompt_tokens += second.prompt_tokens;
      sum.cached_tokens += second.cached_tokens;
      sum.retractions += second.retractions;
    }
  }
  return {.output_tokens_per_second = sum.output_tokens / (now - oldest),
          .cache_hit_rate = sum.cached_tokens / std::max<double>(sum.prompt_tokens, 1),
          .retractions = sum.retractions,
          .pending_prompt_tokens = pending_prompt_tokens_};
}

Metrics::Second& Metrics::second_at(Clock::time_point time) {
  const auto number = static_cast<int64_t>(seconds(time.time_since_epoch()));
  Second& second = recent_[number % recent_.size()];
  if (second.number != number) {
    second = {.number = number};
  }
  return second;
}

Metrics::Meter::Meter(std::shared_ptr<Metrics> metrics, Kind kind, int64_t prompt_tokens)
    : metrics_(std::move(metrics)), kind_(kind), prompt_tokens_(prompt_tokens) {
  const std::lock_guard lock(metrics_->mutex_);
  metrics_->pending_prompt_tokens_ += prompt_tokens_;
}

// The engine drops the sinks of a submission that it refuses.
Metrics::Meter::~Meter() {
  if (!has_started_) {
    const std::lock_guard lock(metrics_->mutex_);
    metrics_->pending_prompt_tokens_ -= prompt_tokens_;
  }
}

void Metrics::Meter::count(const Chunk& chunk) {
  const Clock::time_point now = Clock::now();
  const double waited = seconds(now - std::exchange(last_output_, now));
  const bool is_first = !std::exchange(has_started_, true);
  Metrics& all = *metrics_;
  const std::lock_guard lock(all.mutex_);
  ++all.chunks_;
  all.last_chunk_time_ = now;
  all.pending_prompt_tokens_ -= is_first ? prompt_tokens_ : 0;
  if (kind_ == Kind::kProbe) {
    return;
  }

  Totals& totals = all.totals_[kind_ == Kind::kStreamed ? 1 : 0];
  Second& second = all.second_at(now);
  const int64_t tokens = std::ssize(chunk.tokens);
  const bool is_aborted = chunk.finish && chunk.finish->reason == FinishReason::kAbort;
  if (is_first && (tokens > 0 || !is_aborted)) {
    count_start(chunk, totals, second);
  } else if (tokens > 0) {
    all.token_gap_seconds_.add(waited / tokens, tokens);
  }
  output_tokens_ += tokens;
  totals.output_tokens += tokens;
  second.output_tokens += tokens;
  all.acceptance_ += chunk.acceptance;
  (all.recent_acceptance_ += chunk.acceptance).fade();
  if (chunk.retractions > retractions_) {
    second.retractions += chunk.retractions - retractions_;
    retractions_ = chunk.retractions;
  }
  if (chunk.finish) {
    ++totals.requests;
    totals.request_seconds.add(seconds(now - submitted_));
    all.output_lengths_.add(output_tokens_);
    all.aborted_requests_ += is_aborted ? 1 : 0;
  }
}

void Metrics::Meter::count_start(const Chunk& chunk, Totals& totals, Second& second) {
  totals.first_token_seconds.add(seconds(last_output_ - submitted_));
  totals.prompt_tokens += prompt_tokens_;
  second.prompt_tokens += prompt_tokens_;
  second.cached_tokens += chunk.cached_tokens;
  metrics_->cached_tokens_ += chunk.cached_tokens;
  metrics_->host_hit_tokens_ += chunk.tier_hits.host_tokens;
  metrics_->storage_hit_tokens_ += chunk.tier_hits.storage_tokens;
  metrics_->queue_seconds_.add(chunk.queue_seconds);
  metrics_->prompt_lengths_.add(prompt_tokens_);
}

}  // namespace sapwood
