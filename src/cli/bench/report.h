// A benchmark's figures, as JSON and as a table of that JSON.
#pragma once

#include <string>

#include "base/json.h"
#include "cli/bench/workload.h"

namespace sapwood::cli::bench {

// Percentiles interpolate between ranks, as NumPy's do.
Json make_report(const TargetInfo& target, const Workload& workload, const Timings& timings);

std::string format_report(const Json& report);

}  // namespace sapwood::cli::bench
