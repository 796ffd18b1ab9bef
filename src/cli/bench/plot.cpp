#include "cli/bench/plot.h"

#include <algorithm>
#include <cmath>

#include "cli/bench/report.h"

namespace sapwood::cli::bench {
namespace {

// In pixels. Panels stand side by side, each with room on its left for the labels of its axis.
constexpr int kPanelWidth = 340;
constexpr int kPanelHeight = 280;
constexpr int kPanelGap = 70;
constexpr int kTop = 96;
constexpr int kBottom = 56;
constexpr int kLabelClearance = 16;

constexpr std::string_view kStyle =
    "text{font:12px sans-serif;fill:#333}.title{font-size:15px;font-weight:bold}"
    ".heading{font-weight:bold}.grid{stroke:#e4e4e4}polyline{fill:none!important;stroke-width:2}"
    ".p50{stroke:#1d6f42;fill:#1d6f42}.p99{stroke:#c9721b;fill:#c9721b}"
    "polyline.p99{stroke-dasharray:5 3}text.p50,text.p99{stroke:none}";

constexpr const char* kThroughput = "output_tokens_per_s";

// From 0 to a round number, in about five steps.
struct Axis {
  explicit Axis(double largest) {
    const double rough = std::max(largest, 1e-6) / 5;
    const double unit = std::pow(10, std::floor(std::log10(rough)));
    step = unit * (rough <= unit ? 1 : rough <= 2 * unit ? 2 : rough <= 5 * unit ? 5 : 10);
    steps = std::max(1, static_cast<int>(std::ceil(largest / step)));
  }

  double share(double value) const { return value / (step * steps); }

  double step = 0;
  int steps = 0;
};

std::string escape(std::string_view text) {
  std::string out;
  for (const char letter : text) {
    if (letter == '<' || letter == '>' || letter == '&') {
      out += sapwood::format("&#{};", int{letter});
    } else {
      out += static_cast<unsigned char>(letter) < ' ' ? ' ' : letter;
    }
  }
  return out;
}

std::string text(double x, double y, std::string_view anchor, std::string_view words,
                 std::string_view style = "") {
  return sapwood::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}" class="{}">{}</text>{})",
                         x, y, anchor, style, escape(words), '\n');
}

std::string grid_line(double x, double y, std::string_view stroke) {
  return sapwood::format(R"(<path class="grid" d="M{:.1f} {:.1f}{}"/>)", x, y, stroke);
}

template <class Value>
double largest(const Json::Array& runs, const Value& value) {
  return value(*std::ranges::max_element(runs, {}, value));
}

class Panel {
 public:
  Panel(const Json& sweep, const Line& latency)
      : runs_(sweep["runs"].as_array()),
        swept_(sweep["swept"].as_string()),
        latency_(latency),
        across_(largest(runs_, [](const Json& run) { return run[kThroughput].as_number(); })),
        up_(largest(runs_, [&](const Json& run) { return run[latency.key]["p99"].as_number(); })) {}

  std::string draw() const { return axes() + curve("p99") + curve("p50") + load_labels(); }

 private:
  double x(double throughput) const { return kPanelWidth * across_.share(throughput); }
  double y(double milliseconds) const { return kPanelHeight * (1 - up_.share(milliseconds)); }
  std::pair<double, double> place(const Json& run, std::string_view statistic) const {
    return {x(run[kThroughput].as_number()), y(run[latency_.key][statistic].as_number())};
  }

  std::string axes() const {
    std::string svg = text(0, -22, "start", sapwood::format("{}, ms", latency_.label), "heading") +
                      text(kPanelWidth / 2.0, kPanelHeight + 38, "middle", "Output tokens/s");
    for (int tick = 0; tick <= across_.steps; ++tick) {
      const double value = tick * across_.step;
      svg += grid_line(x(value), 0, sapwood::format("v{}", kPanelHeight)) +
             text(x(value), kPanelHeight + 17, "middle", sapwood::format("{:g}", value));
    }
    for (int tick = 0; tick <= up_.steps; ++tick) {
      const double value = tick * up_.step;
      svg += grid_line(0, y(value), sapwood::format("h{}", kPanelWidth)) +
             text(-7, y(value) + 4, "end", sapwood::format("{:g}", value));
    }
    return svg;
  }

  std::string curve(std::string_view statistic) const {
    std::string points;
    std::string dots;
    for (const Json& run : runs_) {
      const auto [left, top] = place(run, statistic);
      points += sapwood::format("{:.1f},{:.1f} ", left, top);
      dots += sapwood::format(R"(<circle class="{}" cx="{:.1f}" cy="{:.1f}" r="3"/>)", statistic,
                              left, top);
    }
    return sapwood::format(R"(<polyline class="{}" points="{}"/>{}{})", statistic, points, dots,
                           '\n');
  }

  // One that would cover the label before it is left out.
  std::string load_labels() const {
    std::string svg;
    std::pair<double, double> last(-kPanelWidth, 0);
    for (const Json& run : runs_) {
      const auto [left, top] = place(run, "p99");
      if (std::hypot(left - last.first, top - last.second) >= kLabelClearance) {
        svg += text(left - 4, top - 6, "end", sapwood::format("{:g}", run[swept_].as_number()));
        last = {left, top};
      }
    }
    return svg;
  }

  const Json::Array& runs_;
  std::string_view swept_;
  Line latency_;
  Axis across_;
  Axis up_;
};

}  // namespace

std::string draw_sweep(const Json& sweep) {
  const Json& first = sweep["runs"].as_array().front();
  const bool by_rate = sweep["swept"].as_string() == "request_rate";
  std::string body =
      text(kPanelGap, 26, "start",
           sapwood::format("{} on {}", first["model"].as_string(), first["target"].as_string()),
           "title") +
      text(kPanelGap, 46, "start",
           sapwood::format("{}. Points are labelled with their {}.", describe_sweep(sweep),
                           by_rate ? "requests a second" : "requests at once"));
  int left = kPanelGap;
  for (const Line& latency : kLatencies) {
    if (first[latency.key].is_object()) {  // one output token has no time between tokens
      body += sapwood::format("<g transform=\"translate({} {})\">\n{}</g>\n", left, kTop,
                              Panel(sweep, latency).draw());
      left += kPanelWidth + kPanelGap;
    }
  }
  const int right = left - kPanelGap;
  body += text(right - 60, 46, "end", "\u2501 median", "p50") +
          text(right, 46, "end", "\u2505 p99", "p99");
  return sapwood::format(
      R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {0} {1}" width="{0}" height="{1}">)"
      "\n<style>{2}</style>\n<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{3}</svg>\n",
      right + kPanelGap / 2, kTop + kPanelHeight + kBottom, kStyle, body);
}

}  // namespace sapwood::cli::bench
