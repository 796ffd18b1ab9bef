// Reference norms, products and lookups, over row-major matrices.
#include <cmath>
#include <numbers>
#include <numeric>
#include <vector>

#include "backend/ref/ops.h"

namespace sapwood::ref {
namespace {

// Quantized fields lie one after another, as they are handed over.
struct RowMajorMatrix final : Matrix {
  void read_row(int64_t index, std::span<float> out) const {
    if (format.code == Element::kNone) {
      widen(values.dtype, values.row(index), out);
    } else {
      dequantize_row(format, fields.skip(format, values.columns, index), input_order, out);
    }
  }

  Buffer storage;
  Tensor values;
  Gate gate = Gate::kNone;
  WeightFormat format;
  FieldPointers fields;
  std::vector<int32_t> input_order;
};

void load_quantized(const MatrixSpec& spec, RowMajorMatrix& matrix) {
  matrix.format = spec.parts.front().quantized->format;
  matrix.input_order = spec.parts.front().quantized->input_order;
  auto* next = matrix.values.row<uint8_t>(0);
  for (const Field field : kFields) {
    matrix.fields[field] = next;
    next += spec.rows() * matrix.format.row_bytes(field, spec.inputs());
  }
  FieldPointers target = matrix.fields;
  for (const WeightSource& part : spec.parts) {
    part.quantized->read(0, part.rows(), target);
    target = target.skip(matrix.format, spec.inputs(), part.rows());
  }
}

std::vector<float> normalized_row(const Norm& norm, Tensor input, int row) {
  std::vector<float> values(input.row<float>(row), input.row<float>(row) + input.columns);
  normalize(norm, values);
  return values;
}

double dot(std::span<const float> left, std::span<const float> right) {
  return std::transform_reduce(left.begin(), left.end(), right.begin(), 0.0);
}

class Embedding final : public EmbeddingOp {
 public:
  explicit Embedding(EmbeddingSpec spec) : spec_(std::move(spec)) {}

  std::string kernels() const override { return "scalar"; }

  void run(const TokenId* tokens, Tensor output) const override {
    const auto& matrix = static_cast<const RowMajorMatrix&>(*spec_.matrix);
    for (int row = 0; row < output.rows; ++row) {
      SAPWOOD_CHECK(tokens[row] >= 0 && tokens[row] < matrix.values.rows);
      const std::span values(output.row<float>(row), output.columns);
      matrix.read_row(tokens[row], values);
      for (float& value : values) {
        value *= spec_.scale;
      }
    }
  }

 private:
  EmbeddingSpec spec_;
};

class RmsNorm final : public NormOp {
 public:
  std::string kernels() const override { return "scalar"; }

  void run(const Norm& norm, Tensor input, Tensor output, bool accumulate) const override {
    for (int row = 0; row < input.rows; ++row) {
      const std::vector<float> values = normalized_row(norm, input, row);
      auto* target = output.row<float>(row);
      for (int column = 0; column < input.columns; ++column) {
        target[column] = values[column] + (accumulate ? target[column] : 0);
      }
    }
  }
};

class Linear final : public LinearOp {
 public:
  explicit Linear(LinearSpec spec) : spec_(std::move(spec)) {}

  std::string kernels() const override { return "scalar"; }

  void run(const LinearArguments& arguments) const override {
    const auto& [input, norm, output, accumulate] = arguments;
    const auto& matrix = static_cast<const RowMajorMatrix&>(*spec_.matrix);
    SAPWOOD_CHECK(input.rows <= spec_.max_rows && input.columns == matrix.values.columns);
    std::vector<std::vector<float>> inputs(input.rows);
    for (int row = 0; row < input.rows; ++row) {
      inputs[row] = normalized_row(norm, input, row);
    }

    std::vector<float> weights(input.columns);
    std::vector<float> second_weights(input.columns);
    for (int column = 0; column < output.columns; ++column) {
      matrix.read_row(column, weights);
      if (matrix.gate != Gate::kNone) {
        matrix.read_row(output.columns + column, second_weights);
      }
      for (int row = 0; row < input.rows; ++row) {
        double value = dot(inputs[row], weights) + (spec_.bias ? spec_.bias[column] : 0);
        if (matrix.gate != Gate::kNone) {
          value = activate(matrix.gate, value) * dot(inputs[row], second_weights);
        }
        float& target = output.row<float>(row)[column];
        target = static_cast<float>(value + (accumulate ? target : 0));
      }
    }
  }

 private:
  LinearSpec spec_;
};

}  // namespace

double activate(Gate gate, double x) {
  if (gate == Gate::kSilu) {
    return x / (1 + std::exp(-x));
  }
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

void normalize(const Norm& norm, std::span<float> values) {
  if (!norm) {
    return;
  }
  const double root = std::sqrt(dot(values, values) / values.size() + norm.epsilon);
  for (size_t index = 0; index < values.size(); ++index) {
    values[index] = static_cast<float>(values[index] / root * norm.scale[index]);
  }
}

int64_t matrix_bytes(const MatrixSpec& spec, DType dtype) {
  const auto& quantized = spec.parts.front().quantized;
  int64_t row_bytes = quantized ? 0 : int64_t{spec.inputs()} * element_bytes(dtype);
  for (const Field field : kFields) {
    row_bytes += quantized ? quantized->format.row_bytes(field, spec.inputs()) : 0;
  }
  return spec.rows() * row_bytes;
}

std::shared_ptr<const Matrix> load_matrix(const MatrixSpec& spec, DType dtype, Buffer storage) {
  auto matrix = std::make_shared<RowMajorMatrix>();
  matrix->values = Tensor::dense(storage.get(), dtype, spec.rows(), spec.inputs());
  matrix->storage = std::move(storage);
  matrix->gate = spec.gate;
  if (spec.parts.front().quantized) {
    load_quantized(spec, *matrix);
    return matrix;
  }
  int64_t row = 0;
  for (const WeightSource& part : spec.parts) {
    part.read_as(dtype, 0, part.elements(), matrix->values.row(row));
    row += part.rows();
  }
  return matrix;
}

std::unique_ptr<EmbeddingOp> make_embedding(const EmbeddingSpec& spec) {
  return std::make_unique<Embedding>(spec);
}

std::unique_ptr<NormOp> make_norm() {
  return std::make_unique<RmsNorm>();
}

std::unique_ptr<LinearOp> make_linear(const LinearSpec& spec) {
  return std::make_unique<Linear>(spec);
}

}  // namespace sapwood::ref
