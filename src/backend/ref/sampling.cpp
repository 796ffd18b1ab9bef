// Reference sampling and scoring, by sorting the whole vocabulary.
#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "backend/ref/host_step_ops.h"
#include "backend/ref/ops.h"
#include "ops/sampling_noise.h"

namespace sapwood::ref {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Ranked {
  TokenId token = 0;
  double logit = 0;
};

// Most likely first, and the lower id first among equals. NaN counts as impossible.
std::vector<Ranked> rank(Tensor logits, int row) {
  std::vector<Ranked> ranked(logits.columns);
  for (TokenId token = 0; token < logits.columns; ++token) {
    const float logit = logits.row<float>(row)[token];
    ranked[token] = {token, std::isnan(logit) ? -kInfinity : logit};
  }
  std::ranges::stable_sort(ranked, std::greater(), &Ranked::logit);
  return ranked;
}

// Drops the tokens that are less likely than the one at `index`.
void keep_down_to(std::vector<Ranked>& ranked, size_t index) {
  const double lowest = ranked[std::min(index, ranked.size() - 1)].logit;
  std::erase_if(ranked, [lowest](const Ranked& entry) { return entry.logit < lowest; });
}

// Takes logits that are divided by the temperature, the largest being 0.
void filter(std::vector<Ranked>& ranked, const Sampling& sampling) {
  if (sampling.top_k > 0) {
    keep_down_to(ranked, sampling.top_k - 1);
  }
  if (sampling.top_p < 1) {
    double total = 0;
    for (const Ranked& entry : ranked) {
      total += std::exp(entry.logit);
    }
    size_t last = 0;
    for (double mass = 0; last < ranked.size(); ++last) {
      mass += std::exp(ranked[last].logit);
      if (mass >= sampling.top_p * total) {
        break;
      }
    }
    keep_down_to(ranked, last);
  }
  std::erase_if(ranked,
                [&](const Ranked& entry) { return std::exp(entry.logit) < sampling.min_p; });
}

TokenId draw(std::vector<Ranked> ranked, const Sampling& sampling, int position) {
  const Ranked top = ranked.front();
  if (sampling.temperature == 0 || std::isinf(top.logit)) {
    return top.token;
  }
  for (Ranked& entry : ranked) {
    entry.logit = (entry.logit - top.logit) / sampling.temperature;
  }
  filter(ranked, sampling);
  Ranked best = {top.token, -kInfinity};
  for (const auto& [token, logit] : ranked) {
    const double noisy = logit + gumbel_noise(noise_stream(sampling.seed, position), token);
    if (noisy > best.logit || (noisy == best.logit && token < best.token)) {
      best = {token, noisy};
    }
  }
  return best.token;
}

class SortingStepOps final : public HostStepOps {
 public:
  std::string kernels() const override { return "scalar"; }

  void soft_cap(Tensor logits, float cap) const override {
    for (int row = 0; row < logits.rows; ++row) {
      for (float& logit : std::span(logits.row<float>(row), logits.columns)) {
        logit = cap * std::tanh(logit / cap);
      }
    }
  }

  void sample(const Batch& batch, Tensor logits, TokenId* tokens) const override {
    for (int index = 0; index < batch.shape.sampled_rows; ++index) {
      const auto& [row, sampling] = batch.sampled[index];
      tokens[index] = draw(rank(logits, index), sampling, batch.row_lengths[row]);
      batch.state.last_tokens[batch.rows[row].slot] = tokens[index];
    }
  }

  void score(Tensor logits, const TokenId* targets, int top_count,
             Candidate* scores) const override {
    for (int row = 0; row < logits.rows; ++row) {
      const std::vector<Ranked> ranked = rank(logits, row);
      double total = 0;
      for (const Ranked& entry : ranked) {
        total += std::exp(entry.logit - ranked.front().logit);
      }
      const double log_total = ranked.front().logit + std::log(total);
      *scores++ = {targets[row],
                   static_cast<float>(logits.row<float>(row)[targets[row]] - log_total)};
      for (const auto& [token, logit] : std::span(ranked).first(top_count)) {
        *scores++ = {token, static_cast<float>(logit - log_total)};
      }
    }
  }
};

}  // namespace

std::unique_ptr<StepOps> make_step_ops() {
  return std::make_unique<SortingStepOps>();
}

}  // namespace sapwood::ref
