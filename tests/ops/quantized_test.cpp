// Products and lookups with quantized weights, against plain arithmetic on their exact values.
#include "support/quantized.h"

#include <cmath>
#include <numeric>

#include "format/weight_views.h"
#include "ops/device.h"

namespace sapwood {
namespace {

constexpr float kEpsilon = 0.01F;
// Rows repeat after this many, so that the expected values cost little.
constexpr int kPeriod = 7;

struct FormatCase {
  std::string name;
  WeightFormat format;
  bool permuted = false;

  WeightSource weight(int rows, int columns, uint64_t seed, uint64_t order_seed = 1) const {
    const WeightSource source = random_weight(name, {rows, columns}, format, seed);
    return permuted ? with_input_order(source, order_seed) : source;
  }
};

std::vector<FormatCase> format_cases() {
  using enum Element;
  std::vector<FormatCase> cases = {
      {"gptq_permuted", named_format("gptq"), true},
      {"u4_per_16", {.code = kU4, .scales = {kBF16, 16}, .zeros = {kU4, 16}}},
      {"u4_per_row", {.code = kU4, .scales = {kF32}, .zeros = {kU4}}},
      {"i8_per_64", {.code = kI8, .scales = {kBF16, 64}}},
  };
  for (const auto& [name, format] : named_formats()) {
    cases.push_back({std::string(name), format});
  }
  return cases;
}

std::vector<Target> quantized_targets() {
  std::vector<Target> targets = integer_targets();
  for (const Target& target : all_targets()) {
    targets.push_back(target);
  }
  return targets;
}

// For one product. In float32, nothing is rounded. The CPU rounds inputs to 8-bit integers in small
// blocks at most, and a GPU may round them as far as the format says.
double tolerance(const Target& target, const WeightFormat& format) {
  if (target.dtype == DType::kF32) {
    return 1e-4;
  }
  const Element inputs = format.inputs.element;
  const bool has_few_bits = inputs == Element::kE4M3 || inputs == Element::kE2M1;
  if (target.name == "cuda" && inputs != Element::kNone) {
    return has_few_bits ? 0.13 : 0.04;
  }
  return 0.025;
}

template <class T>
std::vector<T> repeated(const std::vector<T>& period, int rows) {
  std::vector<T> values;
  const size_t count = period.size() / kPeriod * rows;
  while (values.size() < count) {
    values.insert(values.end(), period.begin(), period.end());
  }
  values.resize(count);
  return values;
}

Floats normed(Floats rows, const Floats& scale) {
  for (size_t start = 0; start < rows.size(); start += scale.size()) {
    const std::span row(&rows[start], scale.size());
    const double squares = std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
    for (size_t column = 0; column < row.size(); ++column) {
      row[column] *= scale[column] / std::sqrt(squares / row.size() + kEpsilon);
    }
  }
  return rows;
}

// [kPeriod, inputs] times the stacked parts.
Floats product(const Floats& input, const std::vector<WeightSource>& parts) {
  Floats weights;
  for (const WeightSource& part : parts) {
    const Floats values = part.to_floats();
    weights.insert(weights.end(), values.begin(), values.end());
  }
  const size_t width = input.size() / kPeriod;
  Floats output;
  for (size_t row = 0; row < input.size(); row += width) {
    for (size_t column = 0; column < weights.size(); column += width) {
      output.push_back(std::inner_product(&input[row], &input[row] + width, &weights[column], 0.0));
    }
  }
  return output;
}

Floats gated_product(const Floats& input, const std::vector<WeightSource>& parts) {
  Floats output = product(input, {parts[0]});
  std::ranges::transform(output, product(input, {parts[1]}), output.begin(),
                         [](float gate, float up) { return gate / (1 + std::exp(-gate)) * up; });
  return output;
}

class Quantized : public CaseTest<FormatCase> {
 protected:
  double tolerance() const { return sapwood::tolerance(target(), test_case().format); }

  // `compute()`, once for each format. Every test has its own type of function, and so its own map.
  template <class Compute>
  const Floats& once(Compute compute) const {
    return once("", compute);
  }
  template <class Compute>
  const Floats& once(const std::string& variant, Compute compute) const {
    static std::map<std::string, Floats> results;
    Floats& result = results[test_case().name + variant];
    if (result.empty()) {
      result = compute();
    }
    return result;
  }

  void check_experts(const FormatCase& gate, const FormatCase& down) const;

  // The reference back end is slow, and has one path for any number of rows.
  std::vector<int> row_counts(std::vector<int> counts) const {
    return target().name == "ref" ? std::vector{2} : std::move(counts);
  }

  void expect_close(const Floats& actual, const Floats& period, double factor = 1) const {
    const int columns = static_cast<int>(period.size()) / kPeriod;
    const int rows = static_cast<int>(actual.size()) / columns;
    EXPECT_TRUE(all_close(actual, repeated(period, rows), columns, factor * tolerance()))
        << "with " << rows << " rows";
  }
};

INSTANTIATE_TEST_SUITE_P(, Quantized,
                         testing::Combine(testing::ValuesIn(format_cases()),
                                          testing::ValuesIn(quantized_targets())),
                         TestName());

TEST_P(Quantized, StackedPartsWithNormAndBias) {
  constexpr int kInputs = 256;
  constexpr int kOutputs = 184;
  const MatrixSpec matrix = {{test_case().weight(128, kInputs, 1),
                              test_case().weight(40, kInputs, 2),
                              test_case().weight(16, kInputs, 3)}};
  const Floats input = noise(1, kPeriod * kInputs);
  const Floats scale = noise(2, kInputs, 0.3F, 0.6F);
  const Floats bias = noise(3, kOutputs, 0.3F);
  const Floats& expected = once([&] {
    Floats sums = product(normed(input, scale), matrix.parts);
    for (size_t index = 0; index < sums.size(); ++index) {
      sums[index] += bias[index % kOutputs];
    }
    return sums;
  });

  Device device(target(), {.max_rows = 70});
  const Norm norm = {device->load_floats(scale), kEpsilon};
  const auto op = device->bind_linear({device->load_matrix(matrix), device->load_floats(bias), 70});
  device->finish_loading();
  for (const int rows : row_counts({1, 2, 3, 4, 5, 9, 17, 70})) {
    const Tensor output = device.blank_tensor(device->activation_dtype(), rows, kOutputs);
    op->run({device.put_tensor(repeated(input, rows), DType::kF32, kInputs), norm, output});
    expect_close(device.read_tensor(output), expected);
  }
}

TEST_P(Quantized, Gate) {
  constexpr int kInputs = 576;  // which ends in part of a large block
  constexpr int kOutputs = 72;
  const MatrixSpec matrix = {
      {test_case().weight(kOutputs, kInputs, 1), test_case().weight(kOutputs, kInputs, 2)},
      Gate::kSilu};
  const Floats input = noise(1, kPeriod * kInputs);
  const Floats scale = noise(2, kInputs, 0.3F, 0.6F);
  const Floats& expected = once([&] { return gated_product(normed(input, scale), matrix.parts); });

  Device device(target(), {.max_rows = 40});
  const Norm norm = {device->load_floats(scale), kEpsilon};
  const auto op = device->bind_linear({device->load_matrix(matrix), nullptr, 40});
  device->finish_loading();
  for (const int rows : row_counts({1, 8, 40})) {
    const Tensor output = device.blank_tensor(device->activation_dtype(), rows, kOutputs);
    op->run({device.put_tensor(repeated(input, rows), DType::kF32, kInputs), norm, output});
    expect_close(device.read_tensor(output), expected, 3);
  }
}

TEST_P(Quantized, DeepStridedSum) {
  constexpr int kInputs = 1280;
  constexpr int kOutputs = 40;
  const MatrixSpec matrix = {{test_case().weight(kOutputs, kInputs, 1)}};
  const Floats input = noise(1, kPeriod * kInputs);
  const Floats earlier = noise(2, kPeriod * kOutputs, 0.3F);
  const Floats& expected = once([&] {
    Floats sums = product(input, matrix.parts);
    std::ranges::transform(sums, earlier, sums.begin(), std::plus());
    return sums;
  });

  Device device(target(), {.max_rows = 300});
  const auto op = device->bind_linear({device->load_matrix(matrix), nullptr, 300});
  device->finish_loading();
  // The CPU cuts long batches alike for all formats, which cpu_quantized_test.cpp covers.
  for (const int rows : row_counts({1, 6, target().name == "cuda" ? 300 : 13})) {
    const DType dtype = device->activation_dtype();
    const Tensor output = device.put_tensor(repeated(earlier, rows), DType::kF32, kOutputs, 64);
    op->run({device.put_tensor(repeated(input, rows), dtype, kInputs, 64), {}, output, true});
    expect_close(device.read_tensor(output), expected);
  }
}

TEST_P(Quantized, EmbeddingWithATiedHead) {
  constexpr int kVocabulary = 77;
  constexpr int kWidth = 256;
  const std::vector<TokenId> tokens = {0, 76, 17, 17, 31, 32, 64};
  const WeightSource table = test_case().weight(kVocabulary, kWidth, 1);
  const Floats& embedded = once([&] {
    Floats rows(kPeriod * kWidth);
    for (int row = 0; row < kPeriod; ++row) {
      table.read_as(DType::kF32, int64_t{tokens[row]} * kWidth, kWidth, &rows[row * kWidth]);
    }
    std::ranges::for_each(rows, [](float& value) { value *= 2; });
    return rows;
  });
  const Floats input = noise(1, kPeriod * kWidth);

  Device device(target(), {.max_rows = kPeriod});
  const auto matrix = device->load_matrix({{table}});
  const auto embedding = device->bind_embedding({matrix, 2});
  const auto head = device->bind_linear({matrix, nullptr, kPeriod});
  device->finish_loading();
  const Tensor stream = device.blank_tensor(DType::kF32, kPeriod, kWidth);
  embedding->run(device.put(tokens), stream);
  EXPECT_TRUE(all_close(device.read_tensor(stream), embedded, kWidth,
                        target().dtype == DType::kF32 ? 1e-6 : 4e-3));
  const Tensor logits = device.blank_tensor(DType::kF32, kPeriod, kVocabulary);
  head->run({device.put_tensor(input, device->activation_dtype(), kWidth), {}, logits});
  expect_close(device.read_tensor(logits), once([&] { return product(input, {table}); }));
}

// Each expert has input orders of its own.
void Quantized::check_experts(const FormatCase& gate, const FormatCase& down) const {
  constexpr int kExperts = 3;
  constexpr int kSlots = 2;
  constexpr int kWidth = 256;
  constexpr int kInnerWidth = 128;
  ExpertsSpec spec{.slots = kSlots, .max_tokens = 40};
  for (uint64_t seed = 0; seed < 3 * kExperts; seed += 3) {
    spec.experts.push_back({{gate.weight(kInnerWidth, kWidth, seed, seed),
                             test_case().weight(kInnerWidth, kWidth, seed + 1, seed)},
                            down.weight(kWidth, kInnerWidth, seed + 2, seed)});
  }
  const std::vector<int32_t> chosen = {0, 2, 1, 2, 1, 0, 2, 1, 0, 2, 0, 2, 2, 0};
  const Floats weights = noise(3, kPeriod * kSlots, 0.4F, 0.5F);
  const Floats input = noise(1, kPeriod * kWidth);
  const Floats scale = noise(2, kWidth, 0.3F, 1);
  const Floats& expected = once(gate.name + down.name, [&] {
    std::vector<Floats> outputs;
    outputs.reserve(spec.experts.size());
    for (const ExpertWeights& expert : spec.experts) {
      outputs.push_back(
          product(gated_product(normed(input, scale), expert.projections), {expert.down}));
    }
    Floats sums(input.size());
    for (size_t index = 0; index < sums.size(); ++index) {
      for (size_t pair = index / kWidth * kSlots; pair < (index / kWidth + 1) * kSlots; ++pair) {
        sums[index] += weights[pair] * outputs[chosen[pair]][index];
      }
    }
    return sums;
  });

  Device device(target(), {});
  const Norm norm = {device->load_floats(scale), kEpsilon};
  const auto op = device->bind_experts(spec);
  device->finish_loading();
  for (const int tokens : row_counts({1, 4, 40})) {
    const Tensor output = device.blank_tensor(DType::kF32, tokens, kWidth);
    op->run({device.put_tensor(repeated(input, tokens), DType::kF32, kWidth),
             norm,
             {device.put(repeated(chosen, tokens)), device.put(repeated(weights, tokens))},
             output});
    const double coarser = sapwood::tolerance(target(), down.format) / tolerance();
    expect_close(device.read_tensor(output), expected, 2 * std::max(coarser, 1.0));
  }
}

TEST_P(Quantized, Experts) {
  check_experts(test_case(), test_case());
  if (test_case().permuted) {  // one case is enough to show that the three products may differ
    const FormatCase bytes = {"bytes", named_format("fp8_weights")};
    check_experts(test_case(), {"down", named_format("fp8")});
    check_experts(bytes, test_case());
    check_experts({"unordered", test_case().format}, bytes);
  }
}

// As in latent attention: the keys' weights are transposed, and their grids with them.
TEST_P(Quantized, HeadProducts) {
  constexpr int kHeads = 2;
  constexpr int kInputs = 128;
  constexpr int kOutputs = 256;
  for (const bool transposed : {false, true}) {
    SCOPED_TRACE(transposed ? "keys" : "values");
    FormatCase test = test_case();
    for (const Field field : std::span(kFields).subspan(1)) {
      if (Grid& grid = test.format.grid_of_blocks(field); grid && transposed) {
        std::swap(grid.rows, grid.columns);
      }
    }
    const auto head_of = [&](uint64_t seed) {
      return transposed && test.permuted
                 ? sapwood::transposed(test_case().weight(kInputs, kOutputs, seed))
                 : test.weight(kOutputs, kInputs, seed);
    };
    const MatrixSpec matrix = {{head_of(1), head_of(2)}};
    const Floats one_head = noise(1, kPeriod * kInputs);
    const auto both = [&] { return product(one_head, matrix.parts); };
    const Floats& expected = transposed ? once(both) : once([&] { return both(); });
    Floats input;
    for (int head = 0; head < kPeriod * kHeads; ++head) {
      const float* values = &one_head[head / kHeads * kInputs];
      input.insert(input.end(), values, values + kInputs);
    }

    Device device(target(), {.max_tokens = 20});
    const auto op = device->bind_head_product(matrix);
    device->finish_loading();
    for (const int tokens : row_counts({1, 20})) {
      const DType dtype = device->activation_dtype();
      const Tensor output = device.blank_tensor(dtype, tokens, kHeads * kOutputs);
      op->run(device.put_tensor(repeated(input, tokens), dtype, kHeads * kInputs), output);
      expect_close(device.read_tensor(output), expected);
    }
  }
}

}  // namespace
}  // namespace sapwood
