// A series of workloads that differ only in how hard they press.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cli/bench/workload.h"

namespace sapwood::cli::bench {

struct Sweep {
  std::vector<int64_t> concurrencies;
  std::vector<double> rates;
  std::string plot_path;

  // From the lightest load to the heaviest, or none if nothing is swept. The heaviest has the
  // prompts of `base` and the others fewer, so that all take about as long. Throws a StartupError
  // if the flags disagree.
  std::vector<Workload> loads(const Workload& base) const;

  // Of what is swept, in a report.
  std::string_view key() const { return rates.empty() ? "max_concurrency" : "request_rate"; }
};

}  // namespace sapwood::cli::bench
