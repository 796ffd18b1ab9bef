#include "engine/setup/tuning.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "engine/setup/backends.h"
#include "layers/builder.h"
#include "ops/workbench.h"

namespace sapwood {
namespace {

constexpr double kNoise = 0.02;
constexpr Trials kTrials{.count = 3, .seconds = 0.002};
// A graph runs at least this many different tokens, so that it never finds its experts in L2.
constexpr int kLeastGraphTokens = 32;

// 1, 2, 3, 4, 6, 8, 12, 16 and so on.
std::vector<int> token_counts(int most) {
  std::vector<int> counts;
  for (int power = 1; power <= most; power *= 2) {
    counts.push_back(power);
    if (power > 1 && power + power / 2 <= most) {
      counts.push_back(power + power / 2);
    }
  }
  return counts;
}

// One layer of experts on a back end of its own, with random inputs that are routed evenly.
class Bench {
 public:
  Bench(std::unique_ptr<Backend> backend, ExpertsSpec spec)
      : device_(std::move(backend)), slots_(spec.slots) {
    const int64_t experts = std::ssize(spec.experts);
    const auto reload = [&](const float* bias, int64_t count) {
      return bias != nullptr ? device_->load_floats(std::vector(experts * count, 0.1F)) : nullptr;
    };
    spec.projection_bias =
        reload(spec.projection_bias, int64_t{spec.activation.projections()} * spec.inner_width());
    spec.down_bias = reload(spec.down_bias, spec.width());
    norm_ = {device_->load_floats(std::vector(spec.width(), 1.0F)), 1e-6F};
    op_ = device_->bind_experts(spec);
    device_->finish_loading();

    const int tokens = std::max(spec.max_tokens, 2 * kLeastGraphTokens);
    std::vector<float> values(int64_t{tokens} * spec.width());
    std::ranges::generate(
        values, [index = uint64_t{0}]() mutable { return RandomFill{.spread = 1}.at(index++); });
    input_ = Tensor::dense(device_.upload(values), DType::kF32, tokens, spec.width());
    output_ = device_.zeros(DType::kF32, tokens, spec.width());
    routing_ = {device_.upload(draw_experts(tokens, experts)),
                device_.upload(std::vector(int64_t{tokens} * slots_, 1.0F / slots_))};
  }

  Tuning measure(int most_tokens) {
    Tunable& choice = *op_->tunable();
    Tuning tuning{device_->description(), choice.key()};
    for (const int tokens : token_counts(most_tokens)) {
      Tuning::Batch& batch = tuning.batches.emplace_back(Tuning::Batch{tokens});
      for (const std::string& kernel : choice.candidates(tokens)) {
        choice.force(kernel);
        batch.times.push_back({kernel, seconds_for(tokens)});
      }
    }
    return tuning;
  }

 private:
  std::vector<int32_t> draw_experts(int tokens, int64_t experts) const {
    std::vector<int32_t> order(experts);
    std::iota(order.begin(), order.end(), 0);
    std::vector<int32_t> chosen(int64_t{tokens} * slots_);
    for (size_t pair = 0; pair < chosen.size(); ++pair) {
      const size_t slot = pair % slots_;
      std::swap(order[slot], order[slot + random_bits(0, pair) % (experts - slot)]);
      chosen[pair] = order[slot];
    }
    return chosen;
  }

  double seconds_for(int tokens) const {
    const int runs = ceil_div(kLeastGraphTokens, tokens);
    const auto enqueue = [&] {
      for (int first = 0; first < runs * tokens; first += tokens) {
        const int pair = first * slots_;
        op_->run({input_.row_range(first, tokens),
                  norm_,
                  {routing_.experts + pair, routing_.weights + pair},
                  output_.row_range(first, tokens),
                  /*accumulate=*/true});
      }
    };
    return replay_seconds(*device_, enqueue, kTrials) / runs;
  }

  Workbench device_;
  std::unique_ptr<ExpertsOp> op_;
  int slots_;
  Norm norm_;
  Tensor input_;
  Tensor output_;
  Routing routing_;
};

// Builds the model on a back end that only counts. Biases in the result only tell which exist.
std::vector<ExpertsSpec> find_tunable_layers(const Setup& setup, const ModelFactory& build,
                                             const Checkpoint& weights) {
  BackendOptions options = setup.executor.backend;
  options.planned_device = BackendOptions::kLocalDevice;
  const std::unique_ptr<Backend> planner = backend_for(setup.device).make(options);
  std::set<std::string> keys;
  std::vector<ExpertsSpec> layers;
  Assembly assembly;
  assembly.on_experts = [&](const ExpertsSpec& spec, ExpertsOp& op) {
    if (op.tunable() != nullptr && keys.insert(op.tunable()->key()).second) {
      layers.push_back(spec);
    }
  };
  build({*planner,
         weights,
         {options.max_tokens, options.max_rows, options.context_tokens},
         assembly});
  return layers;
}

}  // namespace

const Tuning::Time& Tuning::Batch::best() const {
  const Time& fastest = *std::ranges::min_element(times, {}, &Time::seconds);
  return fastest.seconds < (1 - kNoise) * times.front().seconds ? fastest : times.front();
}

KernelTable Tuning::table() const {
  KernelTable table{device, key};
  int64_t earlier_tokens = 0;
  for (const Batch& batch : batches) {
    if (table.rows.empty() || table.rows.back().kernel != batch.best().kernel) {
      const auto between = static_cast<int>(std::sqrt(earlier_tokens * batch.tokens));
      table.rows.push_back({between + 1, batch.best().kernel});
    }
    earlier_tokens = batch.tokens;
  }
  return table;
}

std::vector<Tuning> tune_experts(const Setup& setup, const ModelFactory& build,
                                 const Checkpoint& weights) {
  std::vector<Tuning> tunings;
  for (const ExpertsSpec& layer : find_tunable_layers(setup, build, weights)) {
    Bench bench(backend_for(setup.device).make(setup.executor.backend), layer);
    tunings.push_back(bench.measure(layer.max_tokens));
  }
  return tunings;
}

}  // namespace sapwood
