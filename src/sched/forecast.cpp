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
constexpr int kRunningPerStraggler = 8;
constexpr float kShareForStragglers = 0.75F;

constexpr auto kEndsLater = [](const Demand& a, const Demand& b) {
  return a.growth_tokens > b.growth_tokens;
};

}  // namespace

int GrowthEstimate::growth_tokens(const Sequence& sequence) const {
  // The last sample is never fed.
  const auto allowed = static_cast<double>(sequence.remaining_samples() - 1);
  const double expected =
      std::min<double>(allowed, usual_output_) * conservativeness_ * caution_ * share_;
  return static_cast<int>(std::min(allowed, expected));
}

// Left to wait, the last few of a queue would have all their steps nearly to themselves. It costs
// less to take them along, even if they are retracted near the end and recomputed.
void GrowthEstimate::on_queue(int waiting, int running) {
  share_ = waiting * kRunningPerStraggler <= running ? kShareForStragglers : 1;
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
bool Forecast::has_room_for(const Demand& newcomer, const Retention& retention, int spare_pages) {
  if (keeps_snapshots(retention)) {
    return spare_pages >= 0;
  }
  int64_t pages = growth_pages(newcomer, retention);
  for (const Demand& demand : demands_) {
    pages += growth_pages(demand, retention);
  }
  if (pages <= spare_pages) {
    return true;
  }
  if (!std::exchange(sorted_, true)) {
    std::sort(demands_.begin(), demands_.end(), kEndsLater);
  }
  const auto place = insert(newcomer);
  pages = peak_growth_pages(retention);
  demands_.erase(place);
  return pages <= spare_pages;
}

std::vector<Demand>::iterator Forecast::insert(const Demand& demand) {
  const auto end = demands_.end();
  return demands_.insert(
      sorted_ ? std::upper_bound(demands_.begin(), end, demand, kEndsLater) : end, demand);
}

int Forecast::growth_pages(const Demand& demand, const Retention& retention) const {
  const int first = first_needed_page(retention, demand.confirmed_tokens, page_tokens_);
  const int end = ceil_div(demand.known_tokens + demand.growth_tokens, page_tokens_);
  const int most =
      std::min(end - first, most_needed_pages(retention, lookahead_tokens_, page_tokens_));
  return std::max(most - (demand.covered_pages - first), 0);
}

// All sequences grow at the same pace, so use peaks just before one of them ends. By then those
// that end sooner have given their pages back. This bound ignores that windows slide.
int64_t Forecast::peak_growth_pages(const Retention& retention) const {
  const auto own_tokens = [&](const Demand& demand) {
    const int first = first_needed_page(retention, demand.confirmed_tokens, page_tokens_);
    return (demand.covered_pages - std::max(first, demand.hit_pages)) * page_tokens_;
  };
  int64_t balance = 0;  // what the living lack already, less what the others give back
  for (const Demand& demand : demands_) {
    balance -= own_tokens(demand);
  }
  const int slack_tokens = page_tokens_ - 1 + lookahead_tokens_;
  int64_t living = 0;
  int64_t peak = 0;
  for (const Demand& demand : demands_) {
    const int covered_tokens = demand.covered_pages * page_tokens_;
    balance += own_tokens(demand);
    balance += std::max(demand.known_tokens + slack_tokens - covered_tokens, 0);
    ++living;
    peak = std::max(peak, balance + living * demand.growth_tokens);
  }
  return peak / page_tokens_;
}

}  // namespace sapwood
