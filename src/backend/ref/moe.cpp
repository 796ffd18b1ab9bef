#include "backend/ref/moe.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>
#include <span>

#include "backend/ref/ops.h"
#include "ops/expert_formats.h"

namespace sapwood::ref {
namespace {

constexpr float kLowest = -std::numeric_limits<float>::infinity();

float sigmoid(float logit) {
  return 1 / (1 + std::exp(-logit));
}

void score(RouteSpec::Score kind, std::span<const float> logits, std::span<float> scores) {
  if (kind == RouteSpec::Score::kSigmoid) {
    std::ranges::transform(logits, scores.begin(), sigmoid);
    return;
  }
  const float top = std::ranges::max(logits);
  std::ranges::transform(logits, scores.begin(), [&](float x) { return std::exp(x - top); });
  const auto total = static_cast<float>(std::accumulate(scores.begin(), scores.end(), 0.0));
  std::ranges::transform(scores, scores.begin(), [&](float power) { return power / total; });
}

// Moves the `count` best candidates to the front, in order. NaN counts as lowest.
void rank(std::span<int> candidates, int count, std::span<const float> merits) {
  const auto key = [&](int index) { return std::pair(-std::fmax(merits[index], kLowest), index); };
  std::ranges::partial_sort(candidates, candidates.begin() + count, {}, key);
}

// Lists the experts of the best groups, and returns them.
std::span<int> eligible_experts(const RouteSpec& spec, std::span<const float> merits,
                                std::span<int> room) {
  const int group_size = spec.experts / spec.groups;
  std::array<int, RouteSpec::kMaxGroups> groups{};
  std::array<float, RouteSpec::kMaxGroups> group_merits{};
  for (int group = 0; spec.groups > 1 && group < spec.groups; ++group) {
    const std::span members = room.first(group_size);
    std::iota(members.begin(), members.end(), group * group_size);
    rank(members, spec.group_leaders, merits);
    for (const int leader : members.first(spec.group_leaders)) {
      group_merits[group] += merits[leader];
    }
    groups[group] = group;
  }
  rank(std::span(groups).first(spec.groups), spec.chosen_groups, group_merits);

  const std::span eligible = room.first(spec.chosen_groups * group_size);
  for (int index = 0; index < eligible.size(); ++index) {
    eligible[index] = groups[index / group_size] * group_size + index % group_size;
  }
  return eligible;
}

class Activate final : public ActivationOp {
 public:
  explicit Activate(const Activation& activation) : activation_(activation) {}

  std::string kernels() const override { return "scalar"; }

  void run(Tensor input, Tensor output) const override {
    for (int row = 0; row < input.rows; ++row) {
      activate_row(activation_, input.row<float>(row), output.columns, output.row<float>(row));
    }
  }

 private:
  Activation activation_;
};

class Route final : public RouteOp {
 public:
  explicit Route(const RouteSpec& spec) : spec_(spec) {}

  std::string kernels() const override { return "scalar"; }

  void run(Tensor logits, Routing routing) const override {
    for (int token = 0; token < logits.rows; ++token) {
      route_token(spec_, logits, token, routing);
    }
  }

 private:
  RouteSpec spec_;
};

class Experts final : public OpenExpertsOp {
 public:
  Experts(Backend& backend, const ExpertsSpec& spec)
      : activation_(spec.activation),
        inner_width_(spec.inner_width()),
        slots_(spec.slots),
        held_(spec.held()) {
    const auto bind = [&](const MatrixSpec& matrix, const float* biases) {
      const float* bias = biases != nullptr ? biases + experts_.size() * matrix.rows() : nullptr;
      return backend.bind_linear({backend.load_matrix(matrix), bias, /*max_rows=*/1});
    };
    const bool separate_gates = has_separate_gates(spec);
    for (const ExpertWeights& weights : spec.experts) {
      Expert expert;
      for (const std::vector<WeightSource>& parts : first_products(weights, separate_gates)) {
        expert.projections.push_back(bind({parts}, spec.projection_bias));
      }
      expert.down = bind({{weights.down}}, spec.down_bias);
      experts_.push_back(std::move(expert));
    }
  }

  std::string kernels() const override { return "scalar"; }

  void run_open(const ExpertsArguments& arguments, const ExpertOpening& opening) const override {
    const auto& [input, norm, routing, output, accumulate] = arguments;
    for (int token = 0; token < input.rows; ++token) {
      std::vector<double> sums(output.columns);
      for (int pair = token * slots_; pair < (token + 1) * slots_; ++pair) {
        const int expert = held_.find(routing.experts[pair]);
        if (expert == kNoExpert) {
          continue;
        }
        const std::vector<float> values =
            run_expert(experts_.at(expert), input.row_range(token, 1), norm, opening, pair);
        for (int column = 0; column < output.columns; ++column) {
          sums[column] += double{routing.weights[pair]} * values[column];
        }
      }
      auto* target = output.row<float>(token);
      for (int column = 0; column < output.columns; ++column) {
        target[column] = static_cast<float>(sums[column] + (accumulate ? target[column] : 0));
      }
    }
  }

 private:
  struct Expert {
    std::vector<std::unique_ptr<LinearOp>> projections;
    std::unique_ptr<LinearOp> down;
  };

  std::vector<float> run_expert(const Expert& expert, Tensor row, const Norm& norm,
                                const ExpertOpening& opening, int pair) const {
    const auto as_row = [](std::vector<float>& values) {
      return Tensor::dense(values.data(), DType::kF32, 1, static_cast<int>(values.size()));
    };
    std::vector<float> projected(activation_.projections() * inner_width_);
    std::vector<float> result(row.columns);
    const auto outputs = static_cast<int>(projected.size() / expert.projections.size());
    for (int part = 0; part < std::ssize(expert.projections); ++part) {
      expert.projections[part]->run(
          {row, norm, as_row(projected).column_range(part * outputs, outputs)});
    }
    activate_pair(activation_, opening, slots_, pair, projected.data(), inner_width_);
    projected.resize(inner_width_);
    expert.down->run({.input = as_row(projected), .output = as_row(result)});
    return result;
  }

  Activation activation_;
  int inner_width_;
  int slots_;
  HeldExperts held_;
  std::vector<Expert> experts_;
};

}  // namespace

void activate_row(const Activation& activation, const float* input, int width, float* output) {
  if (!activation.gated()) {
    std::transform(input, input + width, output, [](float up) { return up < 0 ? 0 : up * up; });
    return;
  }
  if (activation.kind == Activation::Kind::kGeluTanh) {
    std::transform(input, input + width, input + width, output, [](float gate, float up) {
      return static_cast<float>(activate(Gate::kGeluTanh, gate) * up);
    });
    return;
  }
  for (int column = 0; column < width; ++column) {
    const float gate = std::min(input[column], activation.limit);
    const float up = std::clamp(input[width + column], -activation.limit, activation.limit);
    output[column] = gate * sigmoid(activation.slope * gate) * (up + activation.up_offset);
  }
}

void activate_pair(const Activation& activation, const ExpertOpening& opening, int slots, int pair,
                   float* values, int width) {
  const int token = pair / slots;
  const int projected = activation.projections() * width;
  if (opening) {
    std::transform(values, values + projected,
                   opening.terms.row<float>(token) + pair % slots * projected, values, std::plus());
  }
  activate_row(activation, values, width, values);
  if (opening) {
    std::copy_n(values, width, opening.inner.row<float>(token) + pair % slots * width);
  }
}

void route_token(const RouteSpec& spec, Tensor logits, int token, Routing routing) {
  const float* row = logits.row<float>(token);
  std::array<float, RouteSpec::kMaxExperts> scores{};
  std::array<float, RouteSpec::kMaxExperts> merits{};
  std::array<int, RouteSpec::kMaxExperts> room{};
  score(spec.score, std::span(row, spec.experts), std::span(scores).first(spec.experts));
  for (int expert = 0; expert < spec.experts; ++expert) {
    merits[expert] = scores[expert] + (spec.bias != nullptr ? spec.bias[expert] : 0);
  }
  const std::span<int> eligible = eligible_experts(spec, merits, room);
  rank(eligible, spec.chosen, merits);

  float total = 1e-20F;  // sigmoids can all be zero
  for (const int expert : eligible.first(spec.chosen)) {
    total += scores[expert];
  }
  const float factor = spec.renormalize ? spec.scale / total : spec.scale;
  int32_t* experts = routing.experts + token * spec.slots();
  float* weights = routing.weights + token * spec.slots();
  for (int slot = 0; slot < spec.chosen; ++slot) {
    experts[slot] = eligible[slot];
    weights[slot] = scores[eligible[slot]] * factor;
  }
  std::iota(experts + spec.chosen, experts + spec.slots(), spec.experts);
  std::fill_n(weights + spec.chosen, spec.shared,
              spec.shared_gate ? sigmoid(row[spec.experts]) : 1);
}

std::unique_ptr<ActivationOp> make_activation(const Activation& activation) {
  return std::make_unique<Activate>(activation);
}

std::unique_ptr<RouteOp> make_route(const RouteSpec& spec) {
  return std::make_unique<Route>(spec);
}

std::unique_ptr<OpenExpertsOp> make_experts(Backend& backend, const ExpertsSpec& spec) {
  return std::make_unique<Experts>(backend, spec);
}

}  // namespace sapwood::ref
