#include "backend/cpu/recurrence.h"

#include <algorithm>

#include "backend/ref/recurrence.h"

namespace sapwood::cpu {
namespace {

// First all that a token needs is prepared, in parallel over tokens. Then the states take them in,
// in parallel over rows, heads and strips.
class Recurrence final : public RecurrenceOp {
 public:
  Recurrence(Workers& workers, const RecurrenceSpec& spec, const BackendOptions& options)
      : workers_(workers), spec_(spec), strips_(ceil_div(spec.value_size, kStripColumns)) {
    workers.shared.reserve(sizeof(float) * options.max_tokens * prepared_width());
    workers.own.reserve(strip_bytes());
  }

  std::string kernels() const override { return "convolution, scan by strips"; }

  std::vector<Plane> planes() const override {
    const int64_t state_bytes = strip_bytes() * strips_ * spec_.value_heads;
    return {ref::tail_plane(spec_),
            {"states", "float32 [head, strip, key, column]", state_bytes, 1}};
  }

  void run(const RecurrenceArguments& arguments) const override {
    const BatchShape& shape = arguments.batch.shape;
    for (int row = 0; row < shape.rows; ++row) {
      ref::RecurrentRow(arguments, row).clear_fresh_tail();
    }
    workers_.for_each_row(shape.tokens, spec_.channels(),
                          [&](int token) { prepare(arguments, token); });

    // Rows are innermost, so that each thread gets its share of the long ones.
    const int row_tasks = spec_.value_heads * strips_;
    workers_.pool.run(row_tasks * shape.rows, [&](int task, int thread) {
      scan(arguments, ref::RecurrentRow(arguments, task % shape.rows), task / shape.rows, thread);
    });
  }

 private:
  int64_t strip_floats() const { return int64_t{spec_.key_size} * kStripColumns; }
  int64_t strip_bytes() const { return strip_floats() * int64_t{sizeof(float)}; }

  // For each token: the convolved channels, the decays and the strengths.
  int prepared_width() const { return spec_.channels() + spec_.step_width() + spec_.value_heads; }
  Tensor prepared(int first_token, int count) const {
    return Tensor::dense(workers_.shared.memory.get(), DType::kF32, first_token + count,
                         prepared_width())
        .row_range(first_token, count);
  }

  void prepare(const RecurrenceArguments& arguments, int token) const {
    const std::span rows(arguments.batch.rows, arguments.batch.shape.rows);
    const auto after = std::ranges::upper_bound(rows, token, {}, &BatchRow::first_token);
    const ref::RecurrentRow row(arguments, static_cast<int>(after - rows.begin()) - 1);
    const int offset = token - row.first_token();
    if (offset >= row.tree().end()) {
      return;
    }
    FilterInputs inputs;
    for (int tap = 0; tap < RecurrenceSpec::kTaps; ++tap) {
      inputs[tap] = row.tapped(offset, tap);
    }
    auto* qkv = prepared(token, 1).row<float>(0);
    workers_.kernels.recurrence.convolve(spec_, inputs, qkv);

    const float* steps = arguments.steps.row<float>(token);
    float* decays = qkv + spec_.channels();
    if (spec_.decay_floor < 0) {
      workers_.kernels.recurrence.floored_decays(spec_, steps, decays);
    } else {
      for (int index = 0; index < spec_.step_width(); ++index) {
        decays[index] =
            ref::decay(spec_, index / spec_.head_steps(), steps[index] + spec_.step_bias[index]);
      }
    }
    for (int head = 0; head < spec_.value_heads; ++head) {
      decays[spec_.step_width() + head] =
          spec_.is_delta() ? ref::sigmoid(arguments.strengths.row<float>(token)[head])
                           : ref::elapsed_time(spec_, steps[head] + spec_.step_bias[head]);
    }
  }

  void scan(const RecurrenceArguments& arguments, const ref::RecurrentRow& row, int strip,
            int thread) const {
    float* stored = row.state() + strip * strip_floats();
    float* state =
        row.is_tentative() ? reinterpret_cast<float*>(workers_.scratch_of(thread)) : stored;
    row.tree().for_each_path([&](const RowPath& path) {
      if (row.is_fresh()) {
        std::fill_n(state, strip_floats(), 0.0F);
      } else if (state != stored) {
        std::copy_n(stored, strip_floats(), state);
      }
      for (int first = 0, end = 0; first < path.end; first = ++end) {
        while (path.has(end)) {
          ++end;
        }
        if (end > first) {
          scan_run(arguments, row.first_token() + first, end - first, strip, state);
        }
      }
    });
    if (strip == 0) {
      row.advance_tail();
    }
  }

  // Takes a strip through adjacent tokens.
  void scan_run(const RecurrenceArguments& arguments, int first_token, int count, int strip,
                float* state) const {
    const Tensor tokens = prepared(first_token, count);
    workers_.kernels.recurrence.scan({
        .spec = spec_,
        .head = strip / strips_,
        .first_column = strip % strips_ * kStripColumns,
        .strip = state,
        .qkv = tokens,
        .decays = tokens.column_range(spec_.channels(), spec_.step_width()),
        .strengths = tokens.column_range(spec_.channels() + spec_.step_width(), spec_.value_heads),
        .output = arguments.output.row_range(first_token, count),
    });
  }

  Workers& workers_;
  RecurrenceSpec spec_;
  int strips_;  // of a head
};

class OutputGate final : public OutputGateOp {
 public:
  OutputGate(Workers& workers, const OutputGateSpec& spec) : workers_(workers), spec_(spec) {}

  std::string kernels() const override { return "gate"; }

  void run(Tensor values, Tensor gates) const override {
    workers_.for_each_row(values.rows, values.columns, [&](int token) {
      workers_.kernels.recurrence.gate(spec_, values.row<float>(token), gates.row<float>(token),
                                       values.columns);
    });
  }

 private:
  Workers& workers_;
  OutputGateSpec spec_;
};

}  // namespace

std::unique_ptr<RecurrenceOp> make_recurrence(Workers& workers, const RecurrenceSpec& spec,
                                              const BackendOptions& options) {
  return std::make_unique<Recurrence>(workers, spec, options);
}

std::unique_ptr<OutputGateOp> make_output_gate(Workers& workers, const OutputGateSpec& spec) {
  return std::make_unique<OutputGate>(workers, spec);
}

}  // namespace sapwood::cpu
