#include "cli/bench/sweep.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <set>

#include "base/error.h"

namespace sapwood::cli::bench {
namespace {

constexpr int kFewestPrompts = 8;

// A sweep takes minutes, so a plot that could not be saved is refused before it.
void check_writable(const std::filesystem::path& file) {
  const std::filesystem::path folder = std::filesystem::absolute(file).parent_path();
  const std::filesystem::path& judged = access(file.c_str(), F_OK) == 0 ? file : folder;
  if (access(judged.c_str(), W_OK) != 0 || std::filesystem::is_directory(file)) {
    throw StartupError("--plot: cannot write {}", file.string());
  }
}

void check(const Sweep& sweep, const Workload& base) {
  if (!sweep.concurrencies.empty() && !sweep.rates.empty()) {
    throw StartupError("give either --sweep-concurrency or --sweep-request-rate, not both");
  }
  if (!sweep.concurrencies.empty() && base.max_concurrency) {
    throw StartupError("--sweep-concurrency takes the place of --max-concurrency");
  }
  if (!sweep.rates.empty() && base.requests_per_second) {
    throw StartupError("--sweep-request-rate takes the place of --request-rate");
  }
  if (!sweep.plot_path.empty()) {
    if (sweep.concurrencies.empty() && sweep.rates.empty()) {
      throw StartupError("--plot needs --sweep-concurrency or --sweep-request-rate");
    }
    check_writable(sweep.plot_path);
  }
}

}  // namespace

std::vector<Workload> Sweep::loads(const Workload& base) const {
  check(*this, base);
  std::set<double> levels(rates.begin(), rates.end());
  levels.insert(concurrencies.begin(), concurrencies.end());
  std::vector<Workload> loads;
  for (const double level : levels) {
    Workload& load = loads.emplace_back(base);
    const int share = static_cast<int>(std::ceil(base.requests * level / *levels.rbegin()));
    load.requests = std::min(base.requests, std::max(share, kFewestPrompts));
    if (rates.empty()) {
      load.max_concurrency = static_cast<int>(level);
      load.requests = std::max(load.requests, *load.max_concurrency);
    } else {
      load.requests_per_second = level;
    }
  }
  return loads;
}

}  // namespace sapwood::cli::bench
