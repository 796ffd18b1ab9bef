// Writes the metrics in Prometheus' text format, under SGLang's names.
#include <utility>

#include "base/utf8.h"
#include "server/metrics.h"

namespace sapwood {
namespace {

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

const char* engine_type(Handoff role) {
  return role == Handoff::kPrefill ? "prefill" : role == Handoff::kDecode ? "decode" : "unified";
}

}  // namespace

// Writes one family after another. Each label in a list of them begins with a comma.
class Metrics::Page {
 public:
  Page(std::string_view model_name, Handoff role)
      : model_(label("model_name", model_name) + label("engine_type", engine_type(role))),
        rank_(model_ + R"(,tp_rank="0",pp_rank="0",moe_ep_rank="0")") {}

  void add_load(const EngineLoad& load, double cache_tokens, const Activity& activity) {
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

  void add_counts(const Metrics& all, bool has_tiers) {
    counter("num_requests_total", "Requests that have ended; each choice is one.")
        .add(all.totals_, &Totals::requests);
    counter("num_aborted_requests_total", "Those of them that were aborted.")
        .add(model_, all.aborted_requests_);
    counter("prompt_tokens_total", "Prompt tokens, cached or not.")
        .add(all.totals_, &Totals::prompt_tokens);
    counter("cached_tokens_total", "Prompt tokens found in the cache.")
        .add(model_ + label("cache_source", "device"),
             all.cached_tokens_ - all.host_hit_tokens_ - all.storage_hit_tokens_);
    if (has_tiers) {
      add(model_ + label("cache_source", "host"), all.host_hit_tokens_);
      add(model_ + label("cache_source", "storage"), all.storage_hit_tokens_);
    }
    counter("generation_tokens_total", "Output tokens.").add(all.totals_, &Totals::output_tokens);
  }

  void add_histograms(const Metrics& all) {
    histogram("queue_time_seconds", "From submission to the first step.")
        .add(rank_, all.queue_seconds_);
    histogram("time_to_first_token_seconds", "From submission to the first token.")
        .add(all.totals_, &Totals::first_token_seconds);
    histogram("inter_token_latency_seconds", "From one token to the next.")
        .add(model_, all.token_gap_seconds_);
    histogram("e2e_request_latency_seconds", "From submission to the last token.")
        .add(all.totals_, &Totals::request_seconds);
    histogram("prompt_tokens_histogram", "Lengths of prompts.").add(model_, all.prompt_lengths_);
    histogram("generation_tokens_histogram", "Lengths of outputs.")
        .add(model_, all.output_lengths_);
  }

  void add_acceptance(const Acceptance& all, const Acceptance& recent) {
    gauge("spec_accept_length", "Tokens that recent steps gave each request.",
          recent.tokens_per_step());
    gauge("spec_accept_rate", "The accepted share of recent drafts.", recent.rate());
    counter("spec_drafted_tokens_total", "Drafts that were verified.")
        .add(rank_, all.drafted_tokens);
    counter("spec_accepted_tokens_total", "Those of them that were accepted.")
        .add(rank_, all.accepted_tokens);
  }

  void add_http(const decltype(responses_)& responses) {
    std::map<std::string, int64_t> requests;
    counter("http_responses_total", "HTTP responses.");
    for (const auto& [key, count] : responses) {
      const auto& [endpoint, method, status] = key;
      const std::string route = label("endpoint", endpoint) + label("method", method);
      add(route + label("status_code", std::to_string(status)), count);
      requests[route] += count;
    }
    counter("http_requests_total", "HTTP requests.");
    for (const auto& [route, count] : requests) {
      add(route, count);
    }
  }

  std::string text() && { return std::move(text_); }

 private:
  Page& family(std::string_view name, std::string_view type, std::string_view help) {
    name_ = name;
    text_ += format("# HELP sglang:{0} {2}\n# TYPE sglang:{0} {1}\n", name, type, help);
    return *this;
  }

  Page& counter(std::string_view name, std::string_view help) {
    return family(name, "counter", help);
  }

  Page& histogram(std::string_view name, std::string_view help) {
    return family(name, "histogram", help);
  }

  void gauge(std::string_view name, std::string_view help, double value) {
    family(name, "gauge", help).add(rank_, value);
  }

  // These add series to the last family.

  void add(std::string_view labels, double value, std::string_view suffix = {}) {
    text_ += format("sglang:{}{}{{{}}} {}\n", name_, suffix, labels.substr(1), value);
  }

  void add(const std::string& labels, const Histogram& values) {
    int64_t count = 0;
    for (size_t index = 0; index < values.bounds.size(); ++index) {
      count += values.counts[index];
      add(format("{},le=\"{:#}\"", labels, values.bounds[index]), count, "_bucket");
    }
    count += values.counts.back();
    add(labels + label("le", "+Inf"), count, "_bucket");
    add(labels, values.sum, "_sum");
    add(labels, count, "_count");
  }

  template <class Figure>
  void add(const std::array<Totals, 2>& totals, Figure Totals::* figure) {
    add(model_ + label("is_streaming", "false"), totals[0].*figure);
    add(model_ + label("is_streaming", "true"), totals[1].*figure);
  }

  const std::string model_;  // the labels of a request's figures
  const std::string rank_;   // and of a scheduler's
  std::string_view name_;
  std::string text_;
};

std::string Metrics::render(std::string_view model_name, const EngineLoad& load,
                            int64_t cache_tokens) const {
  Page page(model_name, load.role);
  page.add_load(load, cache_tokens, activity());
  const std::lock_guard lock(mutex_);
  page.add_counts(*this, /*has_tiers=*/load.host_total_tokens > 0);
  page.add_histograms(*this);
  page.add_acceptance(acceptance_, recent_acceptance_);
  page.add_http(responses_);
  return std::move(page).text();
}

}  // namespace sapwood
