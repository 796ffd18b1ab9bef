#include "sched/forecast.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "sched/retention.h"

namespace sapwood {
namespace {

constexpr float kCautionPerRetraction = 0.25F;
constexpr float kMostCaution = 8;
constexpr float kCautionSteps = 128;  // it fades by a factor of e in this many
constexpr float kOutputMargin = 1.25F;
constexpr float kOutputsRemembered = 16;

constexpr auto kEndsLater = [](const Footprint& a, const Footprint& b) {
  return a.growth_tokens > b.growth_tokens;
};

}  // namespace

int GrowthEstimate::growth_tokens(const Sequence& sequence) const {
  // The last sample is never fed.
  const auto allowed = static_cast<double>(sequence.remaining_samples() - 1);
  const double expected = std::min<double>(allowed, usual_output_) * conservativeness_ * caution_;
  return static_cast<int>(std::clamp(expected, 0.0, allowed));
}

void GrowthEstimate::on_step() {
  caution_ -= (caution_ - 1) / kCautionSteps;
}

void GrowthEstimate::on_retraction() {
  caution_ = std::min(caution_ + kCautionPerRetraction, kMostCaution);
}

void GrowthEstimate::on_finish(FinishReason reason, int output_tokens) {
  // An output that was cut short shows only that outputs can be at least so long.
  const float seen = kOutputMargin * static_cast<float>(output_tokens);
  if (reason == FinishReason::kStop || seen > usual_output_) {
    usual_output_ += (seen - usual_output_) / kOutputsRemembered;
  }
}

Forecast::Forecast(std::vector<Footprint> running, int page_tokens, int lookahead_tokens)
    : footprints_(std::move(running)),
      page_tokens_(page_tokens),
      lookahead_tokens_(lookahead_tokens) {
  std::sort(footprints_.begin(), footprints_.end(), kEndsLater);
}

Footprint& Forecast::add(const Footprint& footprint) {
  return *footprints_.insert(
      std::upper_bound(footprints_.begin(), footprints_.end(), footprint, kEndsLater), footprint);
}

int64_t Forecast::extra_pages(const Retention& retention) const {
  if (keeps_snapshots(retention)) {
    return 0;
  }
  return std::min(extra_if_none_ends(retention), extra_if_no_window_slides(retention));
}

int64_t Forecast::extra_if_none_ends(const Retention& retention) const {
  const int most_pages = most_needed_pages(retention, lookahead_tokens_, page_tokens_);
  int64_t extra = 0;
  for (const Footprint& footprint : footprints_) {
    const int first = first_needed_page(retention, footprint.confirmed_tokens, page_tokens_);
    const int last = ceil_div(footprint.known_tokens + footprint.growth_tokens, page_tokens_);
    extra += std::max(std::min(last - first, most_pages) - (footprint.covered_pages - first), 0);
  }
  return extra;
}

// All sequences grow at the same pace, so use peaks just before one of them ends. By then those
// that end sooner have given their pages back.
int64_t Forecast::extra_if_no_window_slides(const Retention& retention) const {
  const auto own_tokens = [&](const Footprint& footprint) {
    const int first = first_needed_page(retention, footprint.confirmed_tokens, page_tokens_);
    return (footprint.covered_pages - std::max(first, footprint.hit_pages)) * page_tokens_;
  };
  int64_t balance = 0;  // what the living lack already, less what the others give back
  for (const Footprint& footprint : footprints_) {
    balance -= own_tokens(footprint);
  }
  const int slack_tokens = page_tokens_ - 1 + lookahead_tokens_;
  int64_t living = 0;
  int64_t peak = 0;
  for (const Footprint& footprint : footprints_) {
    const int covered_tokens = footprint.covered_pages * page_tokens_;
    balance += own_tokens(footprint);
    balance += std::max(footprint.known_tokens + slack_tokens - covered_tokens, 0);
    ++living;
    peak = std::max(peak, balance + living * footprint.growth_tokens);
  }
  return peak / page_tokens_;
}

}  // namespace sapwood
