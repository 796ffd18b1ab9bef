// Sampling and scoring in a few passes over the logits, with no sort. A row is a task.
#include <bit>
#include <cfloat>
#include <cmath>
#include <numbers>
#include <span>

#include "backend/cpu/ops.h"
#include "backend/ref/host_step_ops.h"
#include "ops/sampling_noise.h"

namespace sapwood::cpu {
namespace {

// One row of logits, in which NaN counts as impossible.
class Logits {
 public:
  // `scratch` has room for a copy of the row.
  Logits(const Kernels& kernels, Tensor logits, int row, std::byte* scratch)
      : kernels_(kernels),
        values_(logits.row<float>(row)),
        count_(logits.columns),
        top_(kernels.largest(values_, count_)),
        scratch_(reinterpret_cast<float*>(scratch)) {}

  // Top-p needs no threshold. If the winner of the draw fails it, so does every token that is no
  // more likely, and the draw is repeated above them. On average, that halves the mass each time.
  TokenId draw(const Sampling& sampling, uint64_t stream) const {
    if (sampling.temperature == 0 || std::isinf(top_)) {
      return first_top();
    }
    const float scale = std::clamp(1 / sampling.temperature, FLT_MIN, FLT_MAX);
    float floor =
        sampling.top_k > 0 && sampling.top_k < count_ ? ranked(sampling.top_k) : -INFINITY;
    const double nucleus = sampling.top_p < 1 ? sampling.top_p * mass(floor, scale) : 0;
    if (sampling.min_p > 0) {
      floor = std::clamp(top_ + std::log(sampling.min_p) / scale, floor, top_);
    }
    while (true) {
      const TokenId token = noisy_winner(floor, scale, stream);
      floor = std::nextafter(values_[token], INFINITY);
      if (sampling.top_p >= 1 || floor > top_ || mass(floor, scale) < nucleus) {
        return token;
      }
    }
  }

  void score(TokenId target, std::span<Candidate> scores) const {
    const std::span top = scores.subspan(1);
    scores[0] = {target, values_[target]};
    if (!top.empty()) {
      find_top(top);
    }
    const auto log_total = static_cast<float>(std::log(mass(-INFINITY, 1)));
    for (Candidate& candidate : scores) {
      candidate.logprob = candidate.logprob - top_ - log_total;
    }
  }

 private:
  double mass(float floor, float scale) const {
    return kernels_.mass(values_, count_, floor, top_, scale);
  }

  TokenId first_top() const {
    return static_cast<TokenId>(std::find(values_, values_ + count_, top_) - values_) % count_;
  }

  // The logit of a rank, counted from 1. Candidates pile up and are thinned out now and then, which
  // raises the bar for the next, so most logits cost one comparison.
  float ranked(int rank) const {
    const int capacity = std::min(count_, 2 * rank + 64);
    float bar = -INFINITY;
    int held = 0;
    const auto thin_out = [&] {
      std::nth_element(scratch_, scratch_ + rank - 1, scratch_ + held, std::greater());
      bar = scratch_[rank - 1];
      held = rank;
    };
    for (const float logit : std::span(values_, count_)) {
      if (logit > bar) {
        scratch_[held++] = logit;
        if (held == capacity) {
          thin_out();
        }
      }
    }
    if (held >= rank) {
      thin_out();
    }
    return bar;
  }

  // Fills `top` with tokens and their logits, in order.
  void find_top(std::span<Candidate> top) const {
    const float lowest = ranked(static_cast<int>(top.size()));
    auto next = top.begin();
    for (TokenId token = 0; token < count_; ++token) {
      if (values_[token] > lowest) {
        *next++ = {token, values_[token]};
      }
    }
    std::sort(top.begin(), next, [](const Candidate& left, const Candidate& right) {
      return std::pair(-left.logprob, left.token) < std::pair(-right.logprob, right.token);
    });
    for (TokenId token = 0; next != top.end(); ++token) {
      if (std::fmax(values_[token], -INFINITY) == lowest) {
        *next++ = {token, lowest};
      }
    }
  }

  // The noise is at most -ln(uniform), which the leading zeros of the random bits bound. That
  // spares the two logarithms for all but a few tokens.
  TokenId noisy_winner(float floor, float scale, uint64_t stream) const {
    TokenId winner = 0;
    float best = -INFINITY;
    for (TokenId token = 0; token < count_; ++token) {
      if (values_[token] >= floor) {
        const float logit = (values_[token] - top_) * scale;
        const int zeros = std::countl_zero(random_bits(stream, token));
        if (logit + (zeros + 1) * std::numbers::ln2_v<float> > best) {
          if (const float noisy = logit + gumbel_noise(stream, token); noisy > best) {
            best = noisy;
            winner = token;
          }
        }
      }
    }
    return winner;
  }

  const Kernels& kernels_;
  const float* values_;
  int count_;
  float top_;
  float* scratch_;
};

class PooledStepOps final : public ref::HostStepOps {
 public:
  PooledStepOps(Workers& workers, const StepOpsSpec& spec) : workers_(workers) {
    workers.own.reserve(spec.vocabulary * sizeof(float));
  }

  std::string kernels() const override { return workers_.kernels.name; }

  void soft_cap(Tensor logits, float cap) const override {
    workers_.for_each_row(logits.rows, logits.columns, [&](int row) {
      workers_.kernels.soft_cap(logits.row<float>(row), logits.columns, cap);
    });
  }

  void adjust(const Batch& batch, const Adjustments& adjustments, Tensor logits,
              Tensor adjusted) const override {
    workers_.pool.run(logits.rows, [&](int index, int /*thread*/) {
      adjust_row(batch, adjustments, index, logits, adjusted);
    });
  }

  void sample(const Batch& batch, Tensor logits, TokenId* tokens) const override {
    const std::span sampled(batch.sampled, batch.shape.sampled_rows);
    workers_.pool.run(batch.shape.sampled_rows, [&](int index, int thread) {
      const auto& [row, sampling] = sampled[index];
      tokens[index] = Logits(workers_.kernels, logits, index, workers_.scratch_of(thread))
                          .draw(sampling, noise_stream(sampling.seed, batch.row_lengths[row]));
    });
    for (size_t index = 0; index < sampled.size(); ++index) {
      batch.state.last_tokens[batch.rows[sampled[index].row].slot] = tokens[index];
    }
  }

  void score(Tensor logits, const TokenId* targets, int top_count,
             Candidate* scores) const override {
    const size_t count = 1 + top_count;
    workers_.pool.run(logits.rows, [&](int row, int thread) {
      Logits(workers_.kernels, logits, row, workers_.scratch_of(thread))
          .score(targets[row], {scores + row * count, count});
    });
  }

 private:
  Workers& workers_;
};

}  // namespace

std::unique_ptr<StepOps> make_step_ops(Workers& workers, const StepOpsSpec& spec) {
  return std::make_unique<PooledStepOps>(workers, spec);
}

}  // namespace sapwood::cpu
