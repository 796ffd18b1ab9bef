#include "cli/bench/report.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace sapwood::cli::bench {
namespace {

constexpr std::array kTotals{
    Line{"Duration, s", "duration_s"},
    Line{"Requests/s", "requests_per_s"},
    Line{"Input tokens/s", "input_tokens_per_s"},
    Line{"Output tokens/s", "output_tokens_per_s"},
    Line{"Launch to first token, s", "launch_to_first_token_s"},
};

// Null if there are no samples.
Json summarize_in_ms(std::vector<float> seconds) {
  if (seconds.empty()) {
    return {};
  }
  std::ranges::sort(seconds);
  const auto percentile = [&seconds](double share) {
    const double rank = share * static_cast<double>(seconds.size() - 1);
    const auto below = static_cast<size_t>(rank);
    const size_t above = std::min(below + 1, seconds.size() - 1);
    return 1000 * (seconds[below] + (rank - below) * (seconds[above] - seconds[below]));
  };
  const double sum = std::accumulate(seconds.begin(), seconds.end(), 0.0);
  return Json::object({{"mean", 1000 * sum / seconds.size()},
                       {"p50", percentile(0.5)},
                       {"p90", percentile(0.9)},
                       {"p99", percentile(0.99)},
                       {"max", percentile(1)}});
}

Json summarize_turns(const Workload& workload, const Timings& timings) {
  Json turns = Json::array();
  for (int index = 0; index < std::ssize(timings.turns); ++index) {
    const Timings::Turn& turn = timings.turns[index];
    const int64_t prompt_tokens = workload.prompt_tokens(index);
    turns.push_back(
        Json::object({{"prompt_len", prompt_tokens},
                      {"cache_hit_rate",
                       static_cast<double>(turn.cached_tokens) / workload.requests / prompt_tokens},
                      {"time_to_first_token_ms", summarize_in_ms(turn.to_first_token)}}));
  }
  return turns;
}

std::string format_turns(const Json::Array& turns) {
  std::string text = sapwood::format("\n{:<5}{:>10}{:>10}{:>20}{:>10}\n", "Turn", "Prompt",
                                     "Cached", "First token, p50 ms", "p99");
  for (size_t index = 0; index < turns.size(); ++index) {
    const Json& turn = turns[index];
    const Json& wait = turn["time_to_first_token_ms"];
    text += sapwood::format(
        "{:<5}{:>10}{:>9.1f}%{:>20.2f}{:>10.2f}\n", index + 1, turn["prompt_len"].as_integer(),
        100 * turn["cache_hit_rate"].as_number(), wait["p50"].as_number(), wait["p99"].as_number());
  }
  return text;
}

}  // namespace

Json make_report(const TargetInfo& target, const Workload& workload, const Timings& timings) {
  const double requests_per_second = workload.total_requests() / timings.duration;
  const double mean_prompt_tokens =
      (workload.prompt_tokens(0) + workload.prompt_tokens(workload.turns - 1)) / 2.0;
  const int concurrency = workload.max_concurrency.value_or(workload.requests);
  Json report = Json::object({
      {"model", target.model},
      {"target", target.place},
      {"num_prompts", workload.requests},
      {"num_turns", workload.turns},
      {"input_len", workload.input_tokens},
      {"output_len", workload.output_tokens},
      {"max_concurrency", std::min(concurrency, workload.requests)},
      {"request_rate", workload.requests_per_second ? *workload.requests_per_second : Json()},
      {"temperature", workload.temperature},
      {"seed", workload.seed},
      {"duration_s", timings.duration},
      {"requests_per_s", requests_per_second},
      {"input_tokens_per_s", requests_per_second * mean_prompt_tokens},
      {"output_tokens_per_s", requests_per_second * workload.output_tokens},
      {"time_to_first_token_ms", summarize_in_ms(timings.to_first_token)},
      {"time_between_tokens_ms", summarize_in_ms(timings.between_tokens)},
      {"end_to_end_ms", summarize_in_ms(timings.end_to_end)},
  });
  if (!timings.turns.empty()) {
    report.set("turns", summarize_turns(workload, timings));
  }
  return report;
}

std::string format_report(const Json& report) {
  const Json& turns = report["turns"];
  const std::string unit =
      turns.is_array() ? sapwood::format("conversations of {} turns, each", turns.as_array().size())
                       : "requests";
  std::string text =
      sapwood::format("{} on {}\n{} {} of {} input and {} output tokens, at most {} at once\n\n",
                      report["model"].as_string(), report["target"].as_string(),
                      report["num_prompts"].as_integer(), unit, report["input_len"].as_integer(),
                      report["output_len"].as_integer(), report["max_concurrency"].as_integer());
  for (const auto& [label, key] : kTotals) {
    if (report[key].is_number()) {
      text += sapwood::format("{:<25}{:>10.2f}\n", label, report[key].as_number());
    }
  }
  text += sapwood::format("\n{:<25}", "Latency, ms");
  for (const auto& [statistic, value] : report[kLatencies.front().key].as_object()) {
    text += sapwood::format("{:>10}", statistic);
  }
  for (const auto& [label, key] : kLatencies) {
    if (report[key].is_object()) {
      text += sapwood::format("\n{:<25}", label);
      for (const auto& [statistic, value] : report[key].as_object()) {
        text += sapwood::format("{:>10.2f}", value.as_number());
      }
    }
  }
  return text + '\n' + (turns.is_array() ? format_turns(turns.as_array()) : "");
}

std::string describe_sweep(const Json& sweep) {
  const Json& run = sweep["runs"].as_array().front();
  const int64_t turns = run["num_turns"].as_integer();
  return sapwood::format("{} input and {} output tokens{}", run["input_len"].as_integer(),
                         run["output_len"].as_integer(),
                         turns > 1 ? sapwood::format(" in each of {} turns", turns) : "");
}

std::string format_sweep(const Json& sweep) {
  const std::string& swept = sweep["swept"].as_string();
  const Json::Array& runs = sweep["runs"].as_array();
  std::string names = sapwood::format("{:12}{:10}{:>10}", "", "", "Output");
  std::string units =
      sapwood::format("{:>12}{:>10}{:>10}", swept == "request_rate" ? "Requests/s" : "At once",
                      "Prompts", "tokens/s");
  for (const auto& [label, key] : kLatencies) {
    names += sapwood::format("{:>22}", label);
    units += sapwood::format("{:>11}{:>11}", "p50 ms", "p99 ms");
  }
  std::string text =
      sapwood::format("{} on {}\n{}\n\n{}\n{}\n", runs.front()["model"].as_string(),
                      runs.front()["target"].as_string(), describe_sweep(sweep), names, units);
  for (const Json& run : runs) {
    text +=
        sapwood::format("{:>12g}{:>10}{:>10.1f}", run[swept].as_number(),
                        run["num_prompts"].as_integer(), run["output_tokens_per_s"].as_number());
    for (const auto& [label, key] : kLatencies) {
      for (const Json& value : {run[key]["p50"], run[key]["p99"]}) {
        text += value.is_null() ? sapwood::format("{:>11}", "-")
                                : sapwood::format("{:>11.2f}", value.as_number());
      }
    }
    text += '\n';
  }
  return text;
}

}  // namespace sapwood::cli::bench
