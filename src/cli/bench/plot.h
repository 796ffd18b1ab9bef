// Draws a sweep: each kind of latency against throughput.
#pragma once

#include <string>

#include "base/json.h"

namespace sapwood::cli::bench {

// `sweep` is as report.h describes it. Returns an SVG document.
std::string draw_sweep(const Json& sweep);

}  // namespace sapwood::cli::bench
