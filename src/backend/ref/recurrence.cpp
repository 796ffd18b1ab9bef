#include "backend/ref/recurrence.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "backend/ref/ops.h"

namespace sapwood::ref {
namespace {

constexpr int kTailTokens = RecurrenceSpec::kTaps - 1;

void set_length(std::span<double> vector, double length) {
  double squares = RecurrenceSpec::kLengthEpsilon;
  for (const double value : vector) {
    squares += value * value;
  }
  for (double& value : vector) {
    value *= length / std::sqrt(squares);
  }
}

class Recurrence final : public RecurrenceOp {
 public:
  explicit Recurrence(const RecurrenceSpec& spec) : spec_(spec) {}

  std::string kernels() const override { return "reference"; }

  std::vector<Plane> planes() const override {
    return {tail_plane(spec_), {"states", "float32 [head, value, key]", 4 * state_size(), 1}};
  }

  void run(const RecurrenceArguments& arguments) const override {
    for (int index = 0; index < arguments.batch.shape.rows; ++index) {
      const RecurrentRow row(arguments, index);
      row.clear_fresh_tail();
      if (row.is_fresh()) {
        std::fill_n(row.state(), state_size(), 0.0F);
      }
      row.tree().for_each_path([&](const RowPath& path) { follow(arguments, row, path); });
      row.advance_tail();
    }
  }

 private:
  int64_t state_size() const { return int64_t{spec_.value_width()} * spec_.key_size; }

  void follow(const RecurrenceArguments& arguments, const RecurrentRow& row,
              const RowPath& path) const {
    std::vector<float> trial(row.state(), row.state() + (row.is_tentative() ? state_size() : 0));
    float* states = row.is_tentative() ? trial.data() : row.state();
    for (int offset = 0; offset < path.end; ++offset) {
      if (!path.has(offset)) {
        continue;
      }
      const std::vector<double> qkv = convolve(row, offset);
      for (int head = 0; head < spec_.value_heads; ++head) {
        float* state = states + int64_t{head} * spec_.value_size * spec_.key_size;
        advance(arguments, row.first_token() + offset, head, qkv, state);
      }
    }
  }

  std::vector<double> convolve(const RecurrentRow& row, int offset) const {
    const int channels = spec_.channels();
    std::vector<double> qkv(spec_.filter_bias, spec_.filter_bias + channels);
    for (int tap = 0; tap < RecurrenceSpec::kTaps; ++tap) {
      const float* input = row.tapped(offset, tap);
      for (int channel = 0; channel < channels; ++channel) {
        qkv[channel] += double{spec_.filter[tap * channels + channel]} * input[channel];
      }
    }
    for (double& value : qkv) {
      value *= sigmoid(value);
    }
    for (int head = 0; spec_.is_delta() && head < 2 * spec_.key_heads; ++head) {
      set_length(std::span(qkv).subspan(head * spec_.key_size, spec_.key_size),
                 head < spec_.key_heads ? 1 / std::sqrt(spec_.key_size) : 1);
    }
    return qkv;
  }

  void advance(const RecurrenceArguments& arguments, int token, int head,
               const std::vector<double>& qkv, float* state) const {
    const auto step = [&](int channel) {
      const int index = head * spec_.head_steps() + channel % spec_.head_steps();
      return double{arguments.steps.row<float>(token)[index]} + spec_.step_bias[index];
    };
    std::vector<double> decays(spec_.key_size);
    for (int channel = 0; channel < spec_.key_size; ++channel) {
      decays[channel] = decay(spec_, head, step(channel));
    }
    const double* query = &qkv[spec_.query_column(head)];
    const double* key = &qkv[spec_.key_column(head)];

    for (int column = 0; column < spec_.value_size; ++column, state += spec_.key_size) {
      const double value = qkv[spec_.value_column(head) + column];
      double recalled = 0;
      for (int channel = 0; channel < spec_.key_size; ++channel) {
        recalled += state[channel] * decays[channel] * key[channel];
      }
      const double update =
          spec_.is_delta()
              ? sigmoid(arguments.strengths.row<float>(token)[head]) * (value - recalled)
              : elapsed_time(spec_, step(0)) * value;
      double output = spec_.skips[head] * value;
      for (int channel = 0; channel < spec_.key_size; ++channel) {
        state[channel] = state[channel] * decays[channel] + key[channel] * update;
        output += state[channel] * query[channel];
      }
      arguments.output.row<float>(token)[head * spec_.value_size + column] = output;
    }
  }

  RecurrenceSpec spec_;
};

class OutputGate final : public OutputGateOp {
 public:
  explicit OutputGate(const OutputGateSpec& spec) : spec_(spec) {}

  std::string kernels() const override { return "reference"; }

  void run(Tensor values, Tensor gates) const override {
    const bool gates_first = spec_.kind == OutputGateSpec::Kind::kSiluFirst;
    for (int token = 0; token < values.rows; ++token) {
      const std::span row(values.row<float>(token), values.columns);
      if (gates_first) {
        apply(gates.row<float>(token), row);
      }
      for (int first = 0; spec_.norm && first < values.columns; first += spec_.group_size) {
        normalize({spec_.norm.scale + first, spec_.norm.epsilon},
                  row.subspan(first, spec_.group_size));
      }
      if (!gates_first) {
        apply(gates.row<float>(token), row);
      }
    }
  }

 private:
  void apply(const float* gates, std::span<float> values) const {
    for (float& value : values) {
      const double gate = *gates++;
      value *= sigmoid(gate) * (spec_.kind == OutputGateSpec::Kind::kSigmoid ? 1 : gate);
    }
  }

  OutputGateSpec spec_;
};

}  // namespace

RecurrentRow::RecurrentRow(const RecurrenceArguments& arguments, int index)
    : arguments_(arguments), row_(arguments.batch.rows[index]), tree_(arguments.batch, index) {}

float* RecurrentRow::page(PlaneView plane) const {
  const int32_t page = arguments_.batch.state.page_table(arguments_.group, row_.slot)[0];
  return reinterpret_cast<float*>(plane.data + page * plane.page_bytes);
}

float* RecurrentRow::input(int offset) const {
  return offset >= 0 ? arguments_.qkv.row<float>(row_.first_token + offset)
                     : page(arguments_.tails) + (kTailTokens + offset) * arguments_.qkv.columns;
}

const float* RecurrentRow::tapped(int offset, int tap) const {
  return input(tree_.ancestor(offset, kTailTokens - tap));
}

void RecurrentRow::clear_fresh_tail() const {
  if (is_fresh()) {
    std::fill_n(input(-kTailTokens), kTailTokens * arguments_.qkv.columns, 0.0F);
  }
}

void RecurrentRow::advance_tail() const {
  for (int tap = 1; tap <= kTailTokens && !is_tentative(); ++tap) {
    std::copy_n(tapped(tree_.end() - 1, tap), arguments_.qkv.columns, input(tap - 1 - kTailTokens));
  }
}

Plane tail_plane(const RecurrenceSpec& spec) {
  return {"tails", "float32 [token, channel]", int64_t{4} * kTailTokens * spec.channels(), 1};
}

double sigmoid(double x) {
  return 1 / (1 + std::exp(-x));
}

double elapsed_time(const RecurrenceSpec& spec, double step) {
  const double softplus = std::max(step, 0.0) + std::log1p(std::exp(-std::abs(step)));
  return std::clamp<double>(softplus, spec.least_time, spec.most_time);
}

double decay(const RecurrenceSpec& spec, int head, double step) {
  const double rate = spec.rates[head];
  return std::exp(spec.decay_floor < 0 ? spec.decay_floor * sigmoid(rate * step)
                                       : -rate * elapsed_time(spec, step));
}

std::unique_ptr<RecurrenceOp> make_recurrence(const RecurrenceSpec& spec) {
  return std::make_unique<Recurrence>(spec);
}

std::unique_ptr<OutputGateOp> make_output_gate(const OutputGateSpec& spec) {
  return std::make_unique<OutputGate>(spec);
}

}  // namespace sapwood::ref
