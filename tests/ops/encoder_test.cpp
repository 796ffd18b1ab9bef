// The ops of encoders: against their formulas, and attention against the reference.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "ops/device.h"

namespace sapwood {
namespace {

constexpr DType kF32 = DType::kF32;

double tolerance_of(DType dtype) {
  return dtype == kF32 ? 2e-6 : 4e-3;
}

Segments put_segments(Device& device, const std::vector<int32_t>& lengths) {
  std::vector<int32_t> starts = {0};
  std::partial_sum(lengths.begin(), lengths.end(), std::back_inserter(starts));
  return {device.put(starts), static_cast<int>(lengths.size())};
}

class EncoderRows : public TargetTest {
 protected:
  void SetUp() override {
    TargetTest::SetUp();
    if (!IsSkipped()) {
      ops = device.emplace(GetParam(), BackendOptions{})->bind_encoder_ops({});
      (*device)->finish_loading();
    }
  }

  std::optional<Device> device;
  std::unique_ptr<EncoderOps> ops;
};

TEST_P(EncoderRows, LayerNormCentersRowsThatLieFarFromZero) {
  constexpr int kWidth = 200;
  constexpr int kRows = 5;
  const Floats scale = noise(1, kWidth, 0.5F, 1);
  const Floats bias = noise(2, kWidth);
  Floats rows;
  Floats expected;
  for (int index = 0; index < kRows * kWidth; ++index) {
    const float sign = index % 2 == 0 ? 1 : -1;  // so the variance is 9
    const int row = index / kWidth;
    rows.push_back(4096.0F * row + 3 * sign);
    expected.push_back(3 * sign / std::sqrt(9 + 7.0F) * scale[index % kWidth] +
                       bias[index % kWidth]);
  }
  const Tensor stream = device->put_tensor(rows, kF32, kWidth, 8);
  const Tensor copy = device->blank_tensor((*device)->activation_dtype(), kRows, kWidth);
  ops->run(LayerNormArguments{{device->put(scale), device->put(bias), 7}, stream, stream, copy});
  EXPECT_TRUE(all_close(device->read_tensor(stream), expected, kWidth, tolerance_of(kF32)));
  EXPECT_TRUE(all_close(device->read_tensor(copy), expected, kWidth, tolerance_of(copy.dtype)));
}

TEST_P(EncoderRows, NonlinearitiesFollowTheirFormulas) {
  using enum Nonlinearity;
  const std::vector<std::pair<Nonlinearity, double (*)(double)>> formulas = {
      {kGelu, [](double x) { return x * std::erfc(-x * M_SQRT1_2) / 2; }},
      {kGeluTanh,
       [](double x) { return x * (1 + std::tanh(0.7978845608 * (x + 0.044715 * x * x * x))) / 2; }},
      {kQuickGelu, [](double x) { return x / (1 + std::exp(-1.702 * x)); }},
      {kSilu, [](double x) { return x / (1 + std::exp(-x)); }},
      {kRelu, [](double x) { return std::max(x, 0.0); }}};
  constexpr int kWidth = 264;
  for (const auto& [kind, formula] : formulas) {
    for (const float spread : {1.0F, 6.0F, 1e4F}) {
      Floats values = noise(3, 6 * kWidth, spread);
      const Tensor rows = device->put_tensor(values, (*device)->activation_dtype(), kWidth, 8);
      ops->run(NonlinearityArguments{kind, rows});
      std::ranges::transform(values, values.begin(), formula);
      EXPECT_TRUE(all_close(device->read_tensor(rows), values, kWidth, tolerance_of(rows.dtype)))
          << static_cast<int>(kind) << " within " << spread;
    }
  }
}

TEST_P(EncoderRows, TableRowsAreAddedByIndex) {
  constexpr int kWidth = 136;
  const std::vector<int32_t> indices = {2, 0, 2, 1, 1};
  const Floats table = noise(4, 3 * kWidth);
  Floats sums = noise(5, 5 * kWidth);
  const Tensor sum = device->put_tensor(sums, kF32, kWidth, 8);
  ops->run(TableArguments{device->put_tensor(table, kF32, kWidth), device->put(indices), sum});
  for (size_t index = 0; index < sums.size(); ++index) {
    sums[index] += table[indices[index / kWidth] * kWidth + index % kWidth];
  }
  EXPECT_EQ(device->read_tensor(sum), sums);
}

TEST_P(EncoderRows, EachPoolingSumsUpItsOwnSegment) {
  using enum Pooling;
  constexpr int kWidth = 136;
  const auto rows_of = [](const Floats& values) {
    Floats rows;
    for (const float value : values) {
      for (int column = 1; column <= kWidth; ++column) {
        rows.push_back(value * column);
      }
    }
    return rows;
  };
  const Segments segments = put_segments(*device, {1, 4});
  const Tensor input = device->put_tensor(rows_of({-5, 1, 8, 2, 3}), kF32, kWidth, 8);
  for (const auto& [kind, second] : std::map<Pooling, float>{{kFirst, 1},
                                                             {kLast, 3},
                                                             {kMean, 3.5},
                                                             {kWeightedMean, 3.5},
                                                             {kRootMean, 7},
                                                             {kMax, 8}}) {
    const Tensor output = device->blank_tensor(kF32, 2, kWidth);
    ops->run(PoolingArguments{kind, segments, input, output});
    EXPECT_TRUE(all_close(device->read_tensor(output), rows_of({-5, second}), kWidth, 1e-6));
  }
  const Tensor output = device->blank_tensor(kF32, 1, kWidth);
  ops->run(PoolingArguments{kWeightedMean, put_segments(*device, {2}), input, output});
  EXPECT_TRUE(all_close(device->read_tensor(output), rows_of({-1}), kWidth, 1e-6));
}

SAPWOOD_ON_ALL_TARGETS(EncoderRows);

struct SegmentCase {
  std::string name;
  int head_size = 0;
  int rotary_pairs = 0;
  std::vector<int32_t> lengths;
};

Floats attend(const SegmentCase& given, const Target& target) {
  constexpr int kHeads = 3;
  const int tokens = std::reduce(given.lengths.begin(), given.lengths.end());
  const int width = kHeads * given.head_size;
  Device device(target, {});
  const auto ops = device->bind_encoder_ops(
      {kHeads, given.head_size, 3 / std::sqrt(static_cast<float>(given.head_size)), tokens});
  device->finish_loading();
  SegmentAttentionArguments arguments{
      .segments = put_segments(device, given.lengths),
      .qkv =
          device.put_tensor(noise(6, 3 * tokens * width), device->activation_dtype(), 3 * width, 8),
      .output = device.blank_tensor(device->activation_dtype(), tokens, width)};
  if (const int pairs = given.rotary_pairs; pairs > 0) {
    Floats angles = noise(7, 2 * tokens * pairs, 3);
    for (size_t index = 0; index < angles.size(); ++index) {
      if (index / pairs % 2 == 0) {
        angles[index + pairs] = std::sin(angles[index]);
        angles[index] = std::cos(angles[index]);
      }
    }
    arguments.angles = device.put_tensor(angles, kF32, 2 * pairs);
  }
  ops->run(arguments);
  return device.read_tensor(arguments.output);
}

const std::vector<SegmentCase> kSegmentCases = {
    {"sentences_32", 32, 0, {1, 7, 64, 65, 2, 130, 1}},
    {"many_16", 16, 0, std::vector<int32_t>(70, 3)},
    {"sentences_64", 64, 0, {33, 128, 5}},
    {"image_64", 64, 16, {517}},
    {"windows_72", 72, 36, {64, 16, 64, 4}},
    {"images_80", 80, 40, {300, 257}},
    {"long_72", 72, 36, {900, 5, 385}},
    {"long_80", 80, 0, {384}},
    {"images_128", 128, 64, {129, 63}},
};

using SegmentAttention = CaseTest<SegmentCase>;

TEST_P(SegmentAttention, MatchesTheReference) {
  EXPECT_TRUE(all_close(attend(test_case(), target()), reference_result(attend),
                        3 * test_case().head_size, target().dtype == kF32 ? 2e-5 : 2e-2));
}

SAPWOOD_CASES_ON_FAST_TARGETS(SegmentAttention, kSegmentCases);

}  // namespace
}  // namespace sapwood
