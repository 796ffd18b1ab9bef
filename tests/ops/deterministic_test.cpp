// A deterministic back end gives a row the same bits whatever rows are beside it.
#include <algorithm>

#include "ops/device.h"

namespace sapwood {
namespace {

WeightSource weights(uint64_t seed, int outputs, int inputs) {
  return WeightSource::from_noise("weights", {outputs, inputs}, {mix_bits(seed), 0, 0.1F});
}

// Runs the last rows of a batch by themselves, in ever larger numbers. Returns the whole batch's.
template <class Run>
Floats expect_same_rows(int rows, const Run& run_from) {
  Floats whole = run_from(0);
  for (const int count : {1, 2, 7, 16, 17, 64, 65, 129, 256, 700}) {
    if (count < rows) {
      const Floats part = run_from(rows - count);
      EXPECT_TRUE(std::equal(part.rbegin(), part.rend(), whole.rbegin())) << count << " rows";
    }
  }
  return whole;
}

struct ProductCase {
  std::string name;
  int outputs;
  int inputs;
  Gate gate = Gate::kNone;
  bool bias = false;
  bool norm = false;
  bool accumulate = false;
};

// The wide ones make a GPU go through all its sizes of tile.
const ProductCase kProductCases[] = {
    {"odd_biased", 129, 200, Gate::kNone, true, true},
    {"odd_summed", 51, 72, Gate::kNone, true, false, true},
    {"long_summed", 64, 1400, Gate::kNone, false, false, true},
    {"gated", 72, 136, Gate::kGeluTanh, false, true},
    {"wide", 4160, 136, Gate::kNone, true, true},
    {"wide_summed", 8200, 72, Gate::kNone, false, false, true},
    {"wide_gated", 4224, 136, Gate::kSilu, false, true},
    // A GPU has another kernel for a few rows of these widths.
    {"chained_odd", 129, 224, Gate::kNone, true, true},
    {"chained_long", 51, 5152, Gate::kNone, false, true, true},
    {"chained_jointly", 2200, 768, Gate::kNone, true, true},
    {"chained_gated", 72, 288, Gate::kGeluTanh, false, true},
    {"chained_wide_summed", 11000, 96, Gate::kNone, true, false, true},
    {"chained_wide_gated", 4224, 160, Gate::kSilu, false, true},
};

class ProductRun {
 public:
  ProductRun(const ProductCase& test, const Target& target, int rows)
      : test_(test), rows_(rows), device_(target, {.max_tokens = rows, .deterministic = true}) {
    MatrixSpec matrix{{weights(1, test.outputs, test.inputs)}, test.gate};
    if (test.gate != Gate::kNone) {
      matrix.parts.push_back(weights(2, test.outputs, test.inputs));
    }
    const float* bias = test.bias ? device_->load_floats(noise(3, test.outputs)) : nullptr;
    op_ = device_->bind_linear({device_->load_matrix(matrix), bias, rows});
    if (test.norm) {
      norm_ = {device_->load_floats(noise(4, test.inputs, 0.5F, 1)), 1e-5F};
    }
    device_->finish_loading();
    Floats input = noise(5, int64_t{rows} * test.inputs);
    std::ranges::reverse(input);  // so that the last rows do not depend on how many there are
    input_ = device_.put_tensor(input, test.norm ? DType::kF32 : device_->activation_dtype(),
                                test.inputs);
  }

  Floats operator()(int first) {
    const int count = rows_ - first;
    const Tensor output =
        test_.accumulate ? device_.put_tensor(Floats(int64_t{count} * test_.outputs, 1),
                                              DType::kF32, test_.outputs)
                         : device_.blank_tensor(device_->activation_dtype(), count, test_.outputs);
    op_->run({input_.row_range(first, count), norm_, output, test_.accumulate});
    return device_.read_tensor(output);
  }

 private:
  const ProductCase& test_;
  int rows_;
  Device device_;
  std::unique_ptr<LinearOp> op_;
  Norm norm_;
  Tensor input_;
};

using DeterministicProduct = CaseTest<ProductCase>;
SAPWOOD_CASES_ON_FAST_TARGETS(DeterministicProduct, kProductCases);

TEST_P(DeterministicProduct, IsRightAndTheSameInAnyBatch) {
  const int rows = target().name == "cuda" ? 1024 : test_case().outputs > 1000 ? 20 : 300;
  ProductRun run(test_case(), target(), rows);
  const Floats whole = expect_same_rows(rows, [&](int first) { return run(first); });
  const Floats& expected = reference_result([](const ProductCase& test, const Target& reference) {
    return ProductRun(test, reference, 20)(0);
  });
  EXPECT_TRUE(all_close(std::span(whole).last(expected.size()), expected, test_case().outputs,
                        target().dtype == DType::kF32 ? 1e-4 : 2e-2));
}

struct ExpertsCase {
  std::string name;
  int width;
  int inner;
  bool gated = true;
  bool biased = false;
};

const ExpertsCase kExpertsCases[] = {
    {"odd", 136, 72},
    {"chained", 512, 288},
    {"chained_biased", 96, 64, true, true},
    {"chained_ungated", 64, 96, false},
};

using DeterministicExperts = CaseTest<ExpertsCase>;
SAPWOOD_CASES_ON_FAST_TARGETS(DeterministicExperts, kExpertsCases);

TEST_P(DeterministicExperts, AreTheSameInAnyBatch) {
  constexpr int kTokens = 400;
  constexpr int kExperts = 6;
  constexpr int kSlots = 3;
  const auto& [name, width, inner, gated, biased] = test_case();
  Device device(target(), {.max_tokens = kTokens, .deterministic = true});
  ExpertsSpec spec{.slots = kSlots, .max_tokens = kTokens};
  for (uint64_t seed = 0; seed < 3 * kExperts; seed += 3) {
    spec.experts.push_back({{weights(seed, inner, width)}, weights(seed + 2, width, inner)});
    if (gated) {
      spec.experts.back().projections.push_back(weights(seed + 1, inner, width));
    }
  }
  spec.activation.kind = gated ? Activation::Kind::kSwiglu : Activation::Kind::kRelu2;
  if (biased) {
    spec.projection_bias = device->load_floats(noise(4, kExperts * 2 * inner));
    spec.down_bias = device->load_floats(noise(5, kExperts * width));
  }
  const auto op = device->bind_experts(spec);
  const Norm norm{device->load_floats(noise(1, width, 0.5F, 1)), 1e-5F};
  device->finish_loading();

  std::vector<int32_t> chosen(kTokens * kSlots);
  for (size_t pair = 0; pair < chosen.size(); ++pair) {
    chosen[pair] = static_cast<int32_t>((mix_bits(pair / kSlots) % 5 + pair % kSlots) % kExperts);
  }
  const Routing routing{device.put(chosen), device.put(noise(2, kTokens * kSlots, 0.4F, 0.5F))};
  const Tensor input = device.put_tensor(noise(3, kTokens * width), DType::kF32, width);
  expect_same_rows(kTokens, [&](int first) {
    const Tensor output = device.blank_tensor(DType::kF32, kTokens - first, width);
    op->run({input.row_range(first, output.rows),
             norm,
             {routing.experts + first * kSlots, routing.weights + first * kSlots},
             output});
    return device.read_tensor(output);
  });
}

}  // namespace
}  // namespace sapwood
