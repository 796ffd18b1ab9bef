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
  return static_cast<int>(std::min(allowed, expected));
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

// Tries two upper bounds. The first, that no sequence ends, will do while memory is plentiful.
bool Forecast::has_room_for(const Footprint& newcomer, const Retention& retention,
                            int spare_pages) {
  if (keeps_snapshots(retention)) {
    return spare_pages >= 0;
  }
  int64_t pages = growth_pages(newcomer, retention);
  for (const Footprint& footprint : footprints_) {
    pages += growth_pages(footprint, retention);
  }
  if (pages <= spare_pages) {
    return true;
  }
  if (!std::exchange(sorted_, true)) {
    std::sort(footprints_.begin(), footprints_.end(), kEndsLater);
  }
  const auto place = insert(newcomer);
  pages = peak_growth_pages(retention);
  footprints_.erase(place);
  return pages <= spare_pages;
}

std::vector<Footprint>::iterator Forecast::insert(const Footprint& footprint) {
  const auto end = footprints_.end();
  return footprints_.insert(
      sorted_ ? std::upper_bound(footprints_.begin(), end, footprint, kEndsLater) : end, footprint);
}

int Forecast::growth_pages(const Footprint& footprint, const Retention& retention) const {
  const int first = first_needed_page(retention, footprint.confirmed_tokens, page_tokens_);
  const int end = ceil_div(footprint.known_tokens + footprint.growth_tokens, page_tokens_);
  const int most =
      std::min(end - first, most_needed_pages(retention, lookahead_tokens_, page_tokens_));
  return std::max(most - (footprint.covered_pages - first), 0);
}

// All sequences grow at the same pace, so use peaks just before one of them ends. By then those
// that end sooner have given their pages back. This bound ignores that windows slide.
int64_t Forecast::peak_growth_pages(const Retention& retention) const {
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
