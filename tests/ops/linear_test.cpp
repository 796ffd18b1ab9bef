// Products, norms and lookups.
#include <algorithm>
#include <cmath>

#include "ops/device.h"

namespace sapwood {
namespace {

constexpr float kEpsilon = 0.01F;  // large enough to be missed

struct LinearFeatures {
  bool norm = false;
  bool bias = false;
  Gate gate = Gate::kNone;
  bool float_output = false;
  bool accumulate = false;
  std::optional<DType> stored;  // nothing: noise, which a device may draw in place
  int gap = 0;                  // between the rows of both tensors
  std::vector<int> rows = {1, 2, 3, 5, 8, 9, 16, 17, 32, 33, 70, 300};  // ascending
};

struct LinearCase : LinearFeatures {
  LinearCase(std::string name, int inputs, std::vector<int> parts, LinearFeatures features = {})
      : LinearFeatures(std::move(features)),
        name(std::move(name)),
        inputs(inputs),
        parts(std::move(parts)) {}

  std::string name;
  int inputs;
  std::vector<int> parts;  // their outputs
};

const std::vector<LinearCase> kLinearCases = {
    {"plain", 256, {192}},
    {"smallest", 32, {1}},
    {"odd_outputs", 96, {77}},
    {"float_output", 576, {200}, {.float_output = true}},
    {"bias", 160, {130}, {.bias = true}},
    {"accumulate", 1536, {576}, {.accumulate = true}},
    {"accumulate_with_bias", 224, {72}, {.bias = true, .accumulate = true}},
    {"norm", 960, {320}, {.norm = true}},
    {"norm_accumulate", 64, {64}, {.norm = true, .accumulate = true}},
    {"stacked_parts", 512, {256, 40, 40}, {.norm = true, .bias = true}},
    {"silu_gate", 576, {384, 384}, {.norm = true, .gate = Gate::kSilu}},
    {"gelu_gate", 128, {160, 160}, {.norm = true, .gate = Gate::kGeluTanh}},
    {"odd_gate_without_norm", 64, {43, 43}, {.gate = Gate::kSilu}},
    {"narrow_gate_without_norm", 64, {40, 40}, {.gate = Gate::kSilu}},
    // Enough tiles to fill an H100 twice, with ragged edges.
    {"wide_gate", 160, {8440, 8440}, {.norm = true, .gate = Gate::kSilu, .rows = {5, 12, 30, 500}}},
    {"odd_vocabulary", 64, {5003}, {.norm = true, .float_output = true}},
    {"large_vocabulary", 128, {50257}, {.norm = true, .float_output = true, .rows = {1, 3, 9, 25}}},
    {"stored_as_bfloat16", 256, {100, 28}, {.stored = DType::kBF16}},
    {"stored_as_float16", 256, {72, 72}, {.gate = Gate::kSilu, .stored = DType::kF16}},
    {"stored_as_float32", 256, {100, 28}, {.float_output = true, .stored = DType::kF32}},
    {"strided", 128, {96}, {.gap = 64}},
    {"strided_norm_accumulate", 128, {96}, {.norm = true, .accumulate = true, .gap = 64}},
    {"deep", 8192, {136}, {.accumulate = true}},
    {"deep_gate", 4096, {72, 72}, {.norm = true, .gate = Gate::kSilu}},
    {"many_rows", 96, {80}, {.norm = true, .rows = {64, 128, 129, 256, 1100}}},
    {"llama_8b_down", 14336, {4096}, {.accumulate = true, .rows = {1, 4, 9, 18}}},
};

// Values of the size that keeps outputs near 1. In float16 and float32, they need rounding.
WeightSource make_part(const LinearCase& test, int index) {
  const Shape shape = {test.parts[index], test.inputs};
  const RandomFill fill = {mix_bits(index + 100), 0,
                           3 / std::sqrt(static_cast<float>(test.inputs))};
  WeightSource part = WeightSource::from_noise("part", shape, fill);
  if (test.stored == DType::kBF16) {
    part.noise.reset();
  } else if (test.stored == DType::kF32) {
    Floats values(part.elements());
    std::ranges::generate(values, [&, count = 0]() mutable { return fill.at(count++); });
    part = WeightSource::from_values("part", shape, values);
  } else if (test.stored == DType::kF16) {
    const auto read = [fill](int64_t offset, std::span<std::byte> out) {
      for (size_t at = 0; at < out.size() / 2; ++at) {  // any sign and mantissa, 1/16 to 1/4
        const uint64_t bits = random_bits(fill.seed, offset / 2 + at);
        reinterpret_cast<uint16_t*>(out.data())[at] = 0x2c00 + (bits & 0x87ff);
      }
    };
    part = {"part", DType::kF16, shape, read};
  }
  return part;
}

struct LinearValues {
  explicit LinearValues(const LinearCase& test) {
    matrix.gate = test.gate;
    for (int index = 0; index < test.parts.size(); ++index) {
      matrix.parts.push_back(make_part(test, index));
    }
    input = noise(1, int64_t{test.rows.back()} * test.inputs);
    scale = noise(2, test.inputs, 0.3F, 0.6F);
    bias = noise(3, matrix.outputs());
    earlier_output = noise(4, int64_t{test.rows.back()} * matrix.outputs());
  }

  MatrixSpec matrix;
  Floats input;
  Floats scale;
  Floats bias;
  Floats earlier_output;
};

// One output for each of the case's row counts. Smaller inputs are the first rows of the largest.
std::vector<Floats> run_linear(const LinearCase& test, const Target& target) {
  const LinearValues values(test);
  const int outputs = values.matrix.outputs();
  Device device(target, {.max_rows = test.rows.back()});
  const Norm norm = {test.norm ? device->load_floats(values.scale) : nullptr, kEpsilon};
  const auto op = device->bind_linear({device->load_matrix(values.matrix),
                                       test.bias ? device->load_floats(values.bias) : nullptr,
                                       test.rows.back()});
  device->finish_loading();

  const DType input_dtype = test.norm ? DType::kF32 : device->activation_dtype();
  const DType output_dtype =
      test.float_output || test.accumulate ? DType::kF32 : device->activation_dtype();
  std::vector<Floats> results;
  for (const int64_t rows : test.rows) {
    const Tensor input = device.put_tensor(std::span(values.input).first(rows * test.inputs),
                                           input_dtype, test.inputs, test.gap);
    const Tensor output = device.put_tensor(std::span(values.earlier_output).first(rows * outputs),
                                            output_dtype, outputs, test.gap);
    op->run({input, norm, output, test.accumulate});
    results.push_back(device.read_tensor(output));
  }
  return results;
}

Floats run_largest(LinearCase test, const Target& target) {
  test.rows = {test.rows.back()};
  return run_linear(test, target).front();
}

// Inputs are exact in bfloat16, so only a norm or a narrow output rounds. A gate multiplies two
// rounded sums.
double tolerance(const LinearCase& test, DType dtype) {
  const bool rounds = test.norm || !(test.float_output || test.accumulate);
  if (dtype == DType::kF32 || !rounds) {
    return 1e-4;
  }
  return test.gate == Gate::kNone ? 1.2e-2 : 4e-2;
}

using Linear = CaseTest<LinearCase>;
SAPWOOD_CASES_ON_FAST_TARGETS(Linear, kLinearCases);

TEST_P(Linear, MatchesTheReference) {
  const LinearCase& test = test_case();
  if (target().name == "cuda" && test.gate != Gate::kNone && test.parts[0] % 8 != 0) {
    EXPECT_THROW(run_linear(test, target()), StartupError);
    return;
  }
  const Floats& expected = reference_result(run_largest);
  const int outputs = static_cast<int>(expected.size() / test.rows.back());
  for (const Floats& actual : run_linear(test, target())) {
    EXPECT_TRUE(all_close(actual, std::span(expected).first(actual.size()), outputs,
                          tolerance(test, target().dtype)))
        << "with " << actual.size() / outputs << " rows";
  }
}

// The whole op for one output, from the values alone.
double dense_linear(const LinearCase& test, const LinearValues& values, int row, int column) {
  const float* input = &values.input[int64_t{row} * test.inputs];
  const auto product = [&](const WeightSource& part) {
    Floats weights(test.inputs);
    part.read_as(DType::kF32, int64_t{column} * test.inputs, test.inputs, weights.data());
    double sum = 0;
    double squares = 0;
    for (int index = 0; index < test.inputs; ++index) {
      sum += input[index] * (test.norm ? values.scale[index] : 1.0) * weights[index];
      squares += input[index] * input[index];
    }
    return test.norm ? sum / std::sqrt(squares / test.inputs + kEpsilon) : sum;
  };
  double x = product(values.matrix.parts[0]) + (test.bias ? values.bias[column] : 0);
  if (test.gate == Gate::kSilu) {
    x *= (1 + std::tanh(x / 2)) / 2 * product(values.matrix.parts[1]);
  } else if (test.gate == Gate::kGeluTanh) {
    x *= product(values.matrix.parts[1]) / (1 + std::exp(-1.5957691 * x - 0.0713548 * x * x * x));
  }
  return x + (test.accumulate ? values.earlier_output[row * test.parts[0] + column] : 0);
}

TEST(ReferenceLinear, MatchesTheDenseFormula) {
  const std::vector<LinearCase> cases = {
      {"plain", 40, {7}, {.rows = {3}}},
      {"fused", 40, {7}, {.norm = true, .bias = true, .accumulate = true, .gap = 3, .rows = {3}}},
      {"silu", 40, {7, 7}, {.norm = true, .gate = Gate::kSilu, .rows = {3}}},
      {"gelu", 40, {7, 7}, {.gate = Gate::kGeluTanh, .stored = DType::kF16, .rows = {3}}},
  };
  for (const LinearCase& test : cases) {
    const LinearValues values(test);
    Floats expected(3 * 7);
    for (int index = 0; index < expected.size(); ++index) {
      expected[index] = dense_linear(test, values, index / 7, index % 7);
    }
    EXPECT_TRUE(all_close(run_largest(test, reference_target(DType::kF32)), expected, 7, 1e-5))
        << test.name;
  }
}

using Embedding = TargetTest;
SAPWOOD_ON_ALL_TARGETS(Embedding);

TEST_P(Embedding, SharesItsMatrixWithATiedHead) {
  constexpr int kVocabulary = 1003;
  constexpr int kWidth = 96;
  const std::vector<TokenId> tokens = {0, 1002, 17, 17, 31, 32, 63, 64, 991, 500, 1};
  const int rows = static_cast<int>(tokens.size());
  const Floats table = noise(1, kVocabulary * kWidth);
  Device device(GetParam(), {.max_rows = rows});
  const auto matrix =
      device->load_matrix({{WeightSource::from_values("table", {kVocabulary, kWidth}, table)}});
  const auto embedding = device->bind_embedding({matrix, 2});
  const auto head = device->bind_linear({matrix, nullptr, rows});
  device->finish_loading();

  Floats embedded;
  Floats logits(int64_t{rows} * kVocabulary);
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < kWidth; ++column) {
      embedded.push_back(2 * table[tokens[row] * kWidth + column]);
      for (int token = 0; token < kVocabulary; ++token) {
        logits[row * kVocabulary + token] += embedded.back() * table[token * kWidth + column];
      }
    }
  }

  const Tensor stream = device.blank_tensor(DType::kF32, rows, kWidth);
  embedding->run(device.put(tokens), stream);
  EXPECT_EQ(device.read_tensor(stream), embedded);
  const Tensor output = device.blank_tensor(DType::kF32, rows, kVocabulary);
  head->run(
      {.input = device.put_tensor(embedded, device->activation_dtype(), kWidth), .output = output});
  EXPECT_TRUE(all_close(device.read_tensor(output), logits, kVocabulary, 1e-4));
}

Floats dense_norm(Floats values, const Floats& scale) {
  for (size_t start = 0; start < values.size(); start += scale.size()) {
    const std::span row(&values[start], scale.size());
    double squares = 0;
    for (const float value : row) {
      squares += value * value;
    }
    for (size_t column = 0; column < row.size(); ++column) {
      row[column] *= scale[column] / std::sqrt(squares / row.size() + kEpsilon);
    }
  }
  return values;
}

using RmsNorm = TargetTest;
SAPWOOD_ON_ALL_TARGETS(RmsNorm);

TEST_P(RmsNorm, MatchesTheDenseFormulaInEveryMode) {
  for (const auto& [rows, width] : {std::pair(1, 32), {5, 960}, {37, 96}, {3, 8192}}) {
    SCOPED_TRACE(sapwood::format("{} rows of {}", rows, width));
    const Floats values = noise(1, int64_t{rows} * width);
    const Floats scale = noise(2, width, 0.5F, 1);
    Floats expected = dense_norm(values, scale);
    Device device(GetParam(), {.max_rows = rows});
    const Norm norm = {device->load_floats(scale), kEpsilon};
    const auto op = device->bind_norm(width);
    device->finish_loading();

    const Tensor input = device.put_tensor(values, DType::kF32, width);
    const Tensor activations = device.blank_tensor(device->activation_dtype(), rows, width);
    const Tensor sum = device.put_tensor(values, DType::kF32, width, 64);
    op->run(norm, input, activations, false);
    op->run(norm, input, sum, true);
    op->run(norm, input, input, false);
    EXPECT_TRUE(all_close(device.read_tensor(activations), expected, width, 4e-3));
    EXPECT_TRUE(all_close(device.read_tensor(input), expected, width, 1e-5));
    std::ranges::transform(expected, values, expected.begin(), std::plus());
    EXPECT_TRUE(all_close(device.read_tensor(sum), expected, width, 1e-5));
  }
}

}  // namespace
}  // namespace sapwood
