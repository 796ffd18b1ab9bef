// `sapwood bench`: throughput and latency under a synthetic load.
#include <algorithm>

#include "cli/bench/report.h"
#include "cli/commands.h"
#include "cli/terminal.h"

namespace sapwood::cli {
namespace {

bench::Workload warmup_for(const BenchOptions& options) {
  constexpr int kMaxOutputTokens = 32;
  bench::Workload warmup = options.workload;
  warmup.requests = options.warmup_requests;
  warmup.turns = 1;
  warmup.output_tokens = std::min(warmup.output_tokens, kMaxOutputTokens);
  warmup.requests_per_second.reset();
  return warmup;
}

}  // namespace

void run_bench(const Settings& settings) {
  const BenchOptions& options = settings.bench;
  const bool offline = options.url.empty();
  const bench::Clock::time_point launch = bench::Clock::now();
  const auto target = offline ? bench::make_offline_target(settings.engine)
                              : bench::make_http_target(options.url, settings.server.api_key);
  const bench::Timings warmup = bench::run_workload(warmup_for(options), *target);
  const bench::Timings timings = bench::run_workload(options.workload, *target);

  Json report = bench::make_report(target->info(), options.workload, timings);
  if (offline) {
    const std::chrono::duration<double> wait =
        std::min(warmup.first_token, timings.first_token) - launch;
    report.set("launch_to_first_token_s", wait.count());
  }
  print(options.json ? report.dump() + '\n' : bench::format_report(report));
}

}  // namespace sapwood::cli
