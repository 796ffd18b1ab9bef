// `sapwood bench`: throughput and latency under a synthetic load.
#include <algorithm>
#include <fstream>

#include "cli/bench/plot.h"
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

void run_sweep(const BenchOptions& options, const std::vector<bench::Workload>& loads,
               bench::Target& target) {
  Json::Array reports;
  for (const bench::Workload& load : loads) {
    reports.push_back(bench::make_report(target.info(), load, bench::run_workload(load, target)));
    log_info("measured load {} of {}", reports.size(), loads.size());
  }
  const Json sweep = Json::object({{"swept", options.sweep.key()}, {"runs", std::move(reports)}});
  print(options.json ? sweep.dump() + '\n' : bench::format_sweep(sweep));
  if (const std::string& path = options.sweep.plot_path; !path.empty()) {
    if (!(std::ofstream(path) << bench::draw_sweep(sweep) << std::flush)) {
      throw StartupError("--plot: cannot write {}", path);
    }
  }
}

}  // namespace

void run_bench(const Settings& settings) {
  const BenchOptions& options = settings.bench;
  const bool offline = options.url.empty();
  const std::vector<bench::Workload> loads = options.sweep.loads(options.workload);
  const bench::Clock::time_point launch = bench::Clock::now();
  const auto target = offline ? bench::make_offline_target(settings.engine)
                              : bench::make_http_target(options.url, settings.server.api_key);
  const bench::Timings warmup = bench::run_workload(warmup_for(options), *target);
  if (!loads.empty()) {
    run_sweep(options, loads, *target);
    return;
  }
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
