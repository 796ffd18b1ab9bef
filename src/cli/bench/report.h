// A benchmark's figures, as JSON and as a table of that JSON.
#pragma once

#include <array>
#include <string>

#include "base/json.h"
#include "cli/bench/workload.h"

namespace sapwood::cli::bench {

// A figure of a report.
struct Line {
  const char* label;
  const char* key;
};

inline constexpr std::array kLatencies{
    Line{"Time to first token", "time_to_first_token_ms"},
    Line{"Time between tokens", "time_between_tokens_ms"},
    Line{"End to end", "end_to_end_ms"},
};

// Percentiles interpolate between ranks, as NumPy's do.
Json make_report(const TargetInfo& target, const Workload& workload, const Timings& timings);

std::string format_report(const Json& report);

// A sweep is {"swept": the key in which its reports differ, "runs": those reports}.
std::string format_sweep(const Json& sweep);
std::string describe_sweep(const Json& sweep);  // its requests, in one line

}  // namespace sapwood::cli::bench
