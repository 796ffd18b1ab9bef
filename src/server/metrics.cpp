#include "server/metrics.h"

#include <algorithm>
#include <utility>

#include "base/utf8.h"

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

std::string label(std::string_view name, std::string_view value) {
  std::string text = sapwood::format(",{}=\"", name);
  for (const char letter : repair_utf8(value)) {
    if (letter == '\\' || letter == '"' || letter == '\n') {
      text += '\\';
    }
    text += letter == '\n' ? 'n' : letter;
  }
  text += '"';
  return text;
}

}  // namespace

// Writes one family after another. Each label in a list of them begins with a comma.
class Metrics::Page {
 public:
  Page& family(std::string_view name, std::string_view type, std::string_view help) {
    name_ = name;
    text += sapwood::format("# HELP sglang:{0} {2}\n# TYPE sglang:{0} {1}\n", name, type, help);
    return *this;
  }

  Page& add(std::string_view labels, double value, std::string_view suffix = {}) {
    text += sapwood::format("sglang:{}{}{{{}}} {}\n", name_, suffix, labels.substr(1), value);
    return *this;
  }

  Page& add(const std::string& labels, const Histogram& histogram) {
    int64_t count = 0;
    for (size_t index = 0; index < histogram.bounds.size(); ++index) {
      count += histogram.counts[index];
      add(sapwood::format("{},le=\"{:#}\"", labels, histogram.bounds[index]), count, "_bucket");
    }
    count += histogram.counts.back();
    add(labels + label("le", "+Inf"), count, "_bucket");
    return add(labels, histogram.sum, "_sum").add(labels, count, "_count");
  }

  template <class Figure>
  void add(const std::string& labels, const std::array<Totals, 2>& totals,
           Figure Totals::* figure) {
    add(labels + label("is_streaming", "false"), totals[0].*figure);
    add(labels + label("is_streaming", "true"), totals[1].*figure);
  }

  void add_load(const std::string& labels, const EngineLoad& load, double cache_tokens,
                const Activity& activity) {
    const auto gauge = [&](std::string_view name, std::string_view help, double value) {
      family(name, "gauge", help).add(labels, value);
    };
    gauge("num_running_reqs", "Requests that hold a slot.", load.running_requests);
    gauge("num_queue_reqs", "Requests that wait for one.", load.waiting_requests);
    gauge("num_used_tokens", "Cache tokens that running requests hold.", load.used_tokens);
    gauge("max_total_num_tokens", "Tokens that the cache can hold.", cache_tokens);
    gauge("token_usage", "The share of the cache in use.", load.used_tokens / cache_tokens);
    gauge("gen_throughput", "Recent output tokens a second.", activity.output_tokens_per_second);
    gauge("cache_hit_rate", "The cached share of recent prompt tokens.", activity.cache_hit_rate);
    gauge("num_retracted_reqs", "Recent retractions.", activity.retractions);
    if (load.role != Handoff::kNone) {
      gauge(load.role == Handoff::kPrefill ? "num_prefill_inflight_queue_reqs"
                                           : "num_decode_transfer_queue_reqs",
            "Requests whose pages wait for the peer, or are on their way.", load.open_rooms);
    }
    if (load.host_total_tokens > 0) {
      gauge("hicache_host_used_tokens", "Tokens in the host cache.", load.host_used_tokens);
      gauge("hicache_host_total_tokens", "Tokens that it can hold.", load.host_total_tokens);
    }
  }

  void add_acceptance(const std::string& labels, const Acceptance& all, const Acceptance& recent) {
    family("spec_accept_length", "gauge", "Tokens that recent steps gave each request.")
        .add(labels, recent.tokens_per_step());
    family("spec_accept_rate", "gauge", "The accepted share of recent drafts.")
        .add(labels, recent.rate());
    family("spec_drafted_tokens_total", "counter", "Drafts that were verified.")
        .add(labels, all.drafted_tokens);
    family("spec_accepted_tokens_total", "counter", "Those of them that were accepted.")
        .add(labels, all.accepted_tokens);
  }

  void add_http(const decltype(responses_)& responses) {
    std::map<std::string, int64_t> requests;
    family("http_responses_total", "counter", "HTTP responses.");
    for (const auto& [key, count] : responses) {
      const auto& [endpoint, method, status] = key;
      const std::string route = label("endpoint", endpoint) + label("method", method);
      add(route + label("status_code", std::to_string(status)), count);
      requests[route] += count;
    }
    family("http_requests_total", "counter", "HTTP requests.");
    for (const auto& [route, count] : requests) {
      add(route, count);
    }
  }

  std::string text;

 private:
  std::string_view name_;
};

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

std::string Metrics::render(std::string_view model_name, const EngineLoad& load,
                            int64_t cache_tokens) const {
  const char* type = load.role == Handoff::kPrefill  ? "prefill"
                     : load.role == Handoff::kDecode ? "decode"
                                                     : "unified";
  const std::string model = label("model_name", model_name) + label("engine_type", type);
  Page page;
  const std::string rank = model + R"(,tp_rank="0",pp_rank="0",moe_ep_rank="0")";
  page.add_load(rank, load, cache_tokens, activity());

  const std::lock_guard lock(mutex_);
  page.family("num_requests_total", "counter", "Requests that have ended; each choice is one.")
      .add(model, totals_, &Totals::requests);
  page.family("num_aborted_requests_total", "counter", "Those of them that were aborted.")
      .add(model, aborted_requests_);
  page.family("prompt_tokens_total", "counter", "Prompt tokens, cached or not.")
      .add(model, totals_, &Totals::prompt_tokens);
  page.family("cached_tokens_total", "counter", "Prompt tokens found in the cache.")
      .add(model + label("cache_source", "device"),
           cached_tokens_ - host_hit_tokens_ - storage_hit_tokens_);
  if (load.host_total_tokens > 0) {
    page.add(model + label("cache_source", "host"), host_hit_tokens_)
        .add(model + label("cache_source", "storage"), storage_hit_tokens_);
  }
  page.family("generation_tokens_total", "counter", "Output tokens.")
      .add(model, totals_, &Totals::output_tokens);
  page.family("queue_time_seconds", "histogram", "From submission to the first step.")
      .add(rank, queue_seconds_);
  page.family("time_to_first_token_seconds", "histogram", "From submission to the first token.")
      .add(model, totals_, &Totals::first_token_seconds);
  page.family("inter_token_latency_seconds", "histogram", "From one token to the next.")
      .add(model, token_gap_seconds_);
  page.family("e2e_request_latency_seconds", "histogram", "From submission to the last token.")
      .add(model, totals_, &Totals::request_seconds);
  page.family("prompt_tokens_histogram", "histogram", "Lengths of prompts.")
      .add(model, prompt_lengths_);
  page.family("generation_tokens_histogram", "histogram", "Lengths of outputs.")
      .add(model, output_lengths_);
  page.add_acceptance(rank, acceptance_, recent_acceptance_);
  page.add_http(responses_);
  return std::move(page.text);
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
