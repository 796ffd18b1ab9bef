#include "backend/ref/encoder.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <span>
#include <vector>

#include "backend/ref/ops.h"

namespace sapwood::ref {
namespace {

std::span<float> row_of(Tensor tensor, int row) {
  return {tensor.row<float>(row), static_cast<size_t>(tensor.columns)};
}

double apply(Nonlinearity kind, double x) {
  switch (kind) {
    case Nonlinearity::kGelu:
      return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2;
    case Nonlinearity::kGeluTanh:
      return activate(Gate::kGeluTanh, x);
    case Nonlinearity::kQuickGelu:
      return x / (1 + std::exp(-1.702 * x));
    case Nonlinearity::kSilu:
      return activate(Gate::kSilu, x);
    case Nonlinearity::kRelu:
      return std::max(x, 0.0);
  }
  SAPWOOD_UNREACHABLE();
}

class ReferenceEncoderOps final : public EncoderOps {
 public:
  explicit ReferenceEncoderOps(const EncoderSpec& spec) : spec_(spec) {}

  std::string kernels() const override { return "reference"; }

  void run(const LayerNormArguments& arguments) const override {
    const auto& [norm, input, output, copy] = arguments;
    for (int row = 0; row < input.rows; ++row) {
      const std::span values = row_of(input, row);
      const double mean = std::accumulate(values.begin(), values.end(), 0.0) / input.columns;
      double squares = 0;
      for (const float value : values) {
        squares += (value - mean) * (value - mean);
      }
      const double factor = 1 / std::sqrt(squares / input.columns + norm.epsilon);
      for (int column = 0; column < input.columns; ++column) {
        row_of(output, row)[column] = static_cast<float>(
            (values[column] - mean) * factor * norm.scale[column] + norm.bias[column]);
      }
      if (copy.rows > 0) {
        std::ranges::copy(row_of(output, row), copy.row<float>(row));
      }
    }
  }

  void run(const NonlinearityArguments& arguments) const override {
    for (int row = 0; row < arguments.rows.rows; ++row) {
      for (float& value : row_of(arguments.rows, row)) {
        value = static_cast<float>(apply(arguments.kind, value));
      }
    }
  }

  void run(const TableArguments& arguments) const override {
    for (int row = 0; row < arguments.sum.rows; ++row) {
      add_table_row(arguments, row);
    }
  }

  void run(const SegmentAttentionArguments& arguments) const override {
    for (int token = 0; token < arguments.angles.rows; ++token) {
      rotate(arguments.qkv.row<float>(token), row_of(arguments.angles, token));
    }
    const int32_t* starts = arguments.segments.starts;
    for (int segment = 0; segment < arguments.segments.count; ++segment) {
      const int tokens = starts[segment + 1] - starts[segment];
      const Tensor qkv = arguments.qkv.row_range(starts[segment], tokens);
      for (int token = 0; token < tokens; ++token) {
        for (int column = 0; column < width(); column += spec_.head_size) {
          attend(qkv, token, column, arguments.output.row<float>(starts[segment] + token) + column);
        }
      }
    }
  }

  void run(const PoolingArguments& arguments) const override {
    for (int segment = 0; segment < arguments.segments.count; ++segment) {
      pool_segment(arguments, segment);
    }
  }

 private:
  int width() const { return spec_.heads * spec_.head_size; }

  void rotate(float* qkv, std::span<const float> angles) const {
    const size_t pairs = angles.size() / 2;
    for (float* head = qkv; head < qkv + 2 * width(); head += spec_.head_size) {
      for (size_t pair = 0; pair < pairs; ++pair) {
        const double first = head[pair];
        const double second = head[pairs + pair];
        head[pair] = static_cast<float>(first * angles[pair] - second * angles[pairs + pair]);
        head[pairs + pair] =
            static_cast<float>(second * angles[pair] + first * angles[pairs + pair]);
      }
    }
  }

  // For the head that starts at `column`, within one segment.
  void attend(Tensor qkv, int token, int column, float* output) const {
    const float* query = qkv.row<float>(token) + column;
    std::vector<double> weights(qkv.rows);
    for (int other = 0; other < qkv.rows; ++other) {
      const float* key = qkv.row<float>(other) + width() + column;
      weights[other] = spec_.scale * std::inner_product(query, query + spec_.head_size, key, 0.0);
    }
    const double top = std::ranges::max(weights);
    double total = 0;
    for (double& weight : weights) {
      weight = std::exp(weight - top);
      total += weight;
    }
    for (int dimension = 0; dimension < spec_.head_size; ++dimension) {
      double sum = 0;
      for (int other = 0; other < qkv.rows; ++other) {
        sum += weights[other] * qkv.row<float>(other)[2 * width() + column + dimension];
      }
      output[dimension] = static_cast<float>(sum / total);
    }
  }

  EncoderSpec spec_;
};

}  // namespace

std::unique_ptr<EncoderOps> make_encoder_ops(const EncoderSpec& spec) {
  return std::make_unique<ReferenceEncoderOps>(spec);
}

void add_table_row(const TableArguments& arguments, int row) {
  const std::span sum = row_of(arguments.sum, row);
  std::ranges::transform(sum, row_of(arguments.table, arguments.indices[row]), sum.begin(),
                         std::plus());
}

void pool_segment(const PoolingArguments& arguments, int segment) {
  const auto& [kind, segments, input, output] = arguments;
  const int first = segments.starts[segment];
  const int count = segments.starts[segment + 1] - first;
  const std::span pooled = row_of(output, segment);
  if (kind == Pooling::kFirst || kind == Pooling::kLast) {
    std::ranges::copy(row_of(input, kind == Pooling::kFirst ? first : first + count - 1),
                      pooled.begin());
    return;
  }
  std::ranges::fill(pooled, kind == Pooling::kMax ? -INFINITY : 0);
  for (int index = 0; index < count; ++index) {
    const float* values = input.row<float>(first + index);
    const float weight = pooling_weight(kind, index, count, std::sqrt(static_cast<float>(count)));
    for (int column = 0; column < output.columns; ++column) {
      pooled[column] = kind == Pooling::kMax ? std::max(pooled[column], values[column])
                                             : pooled[column] + weight * values[column];
    }
  }
}

}  // namespace sapwood::ref
