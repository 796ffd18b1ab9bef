// Quantized products that are large enough for every tile, split and fusion of the CUDA kernels,
// against the reference. No size is a whole number of tiles.
#include "ops/device.h"
#include "ops/handover.h"
#include "support/quantized.h"

namespace sapwood {
namespace {

// Rows repeat after this many, so that the reference has little to do.
constexpr int kPeriod = 5;

struct LargeCase {
  std::string name;
  double tolerance;  // of two products in a row
};

template <class T>
std::vector<T> repeated(const std::vector<T>& period, int rows) {
  std::vector<T> values(period.size() / kPeriod * rows);
  for (size_t index = 0; index < values.size(); ++index) {
    values[index] = period[index % period.size()];
  }
  return values;
}

class LargeQuantized : public CaseTest<LargeCase> {
 protected:
  WeightSource weight(int rows, int columns, uint64_t seed) const {
    return random_quantized(test_case().name, rows, columns, seed);
  }

  // `bind(device, max_rows)` returns what computes the output for a number of rows. In
  // deterministic mode, a row must also give the same bits in every batch.
  template <class Bind>
  void expect_as_reference(const std::vector<int>& row_counts, Bind bind) const {
    Device reference(reference_target(DType::kBF16), {});
    const Floats period = bind(reference, kPeriod)(kPeriod);
    Device device(target(), {});
    const auto run = bind(device, row_counts.back());
    for (const int rows : row_counts) {
      EXPECT_TRUE(all_close(run(rows), repeated(period, rows), std::ssize(period) / kPeriod,
                            test_case().tolerance))
          << "with " << rows << " rows";
    }

    Device ordered(target(), {.deterministic = true});
    const auto run_ordered = bind(ordered, row_counts.back());
    const Floats alone = run_ordered(kPeriod);
    EXPECT_TRUE(all_close(alone, period, std::ssize(period) / kPeriod, test_case().tolerance));
    for (const int rows : row_counts) {
      EXPECT_TRUE(run_ordered(rows) == repeated(alone, rows))
          << "bits depend on " << rows << " rows";
    }
  }

  void check_network(Gate gate) const {
    constexpr int kWidth = 1160;
    constexpr int kInner = 4360;
    expect_as_reference({2, 7, 12, 30, 45, 90, 130, 600, 2100}, [&](Device& device, int max_rows) {
      const Norm norm{device->load_floats(noise(1, kWidth, 0.3F, 1)), 0.01F};
      const std::shared_ptr up = device->bind_linear(
          {device->load_matrix({{weight(kInner, kWidth, 1), weight(kInner, kWidth, 2)}, gate}),
           nullptr, max_rows});
      const std::shared_ptr down =
          device->bind_linear({device->load_matrix({{weight(kWidth, kInner, 3)}}),
                               device->load_floats(noise(2, kWidth, 0.3F)), max_rows});
      offer_handover(*up, *down);
      device->finish_loading();
      return [=, &device](int rows) {
        const auto put = [&](uint64_t seed, float spread) {
          return device.put_tensor(repeated(noise(seed, kPeriod * kWidth, spread), rows),
                                   DType::kF32, kWidth);
        };
        const Tensor inner = device.blank_tensor(device->activation_dtype(), rows, kInner);
        const Tensor output = put(3, 0.2F);
        up->run({.input = put(4, 5), .norm = norm, .output = inner});
        down->run({.input = inner, .output = output, .accumulate = true});
        return device.read_tensor(output);
      };
    });
  }

  void check_experts(const Activation& activation, bool plain_down, int first_expert = 0) const {
    constexpr int kExperts = 6;
    constexpr int kSlots = 3;
    constexpr int kWidth = 712;
    constexpr int kInner = 328;
    const std::vector<int32_t> chosen{0, 2, 5, 2, 1, 0, 5, 2, 3, 0, 2, 1, 2, 0, 5};
    expect_as_reference({1, 3, 30, 133, 333, 901}, [&](Device& device, int max_rows) {
      ExpertsSpec spec{.activation = activation,
                       .slots = kSlots,
                       .max_tokens = max_rows,
                       .first_expert = first_expert,
                       .layer_experts = first_expert > 0 ? kExperts : 0};
      for (uint64_t seed = uint64_t{3} * first_expert; seed < 3 * kExperts; seed += 3) {
        ExpertWeights& expert = spec.experts.emplace_back();
        for (int part = 0; part < activation.projections(); ++part) {
          expert.projections.push_back(weight(kInner, kWidth, seed + part));
        }
        expert.down = plain_down
                          ? WeightSource::from_noise("down", {kWidth, kInner}, {seed, 0, 0.1F})
                          : weight(kWidth, kInner, seed + 2);
      }
      spec.projection_bias =
          device->load_floats(noise(1, kExperts * activation.projections() * kInner, 0.5F));
      spec.down_bias = device->load_floats(noise(2, kExperts * kWidth, 0.5F));
      const Norm norm{device->load_floats(noise(3, kWidth, 0.3F, 1)), 0.01F};
      const std::shared_ptr op = device->bind_experts(spec);
      device->finish_loading();
      return [=, &device](int rows) {
        const auto put = [&](uint64_t seed, float spread) {
          return device.put_tensor(repeated(noise(seed, kPeriod * kWidth, spread), rows),
                                   DType::kF32, kWidth);
        };
        const Routing routing{device.put(repeated(chosen, rows)),
                              device.put(repeated(noise(4, kPeriod * kSlots, 0.4F, 0.5F), rows))};
        const Tensor output = put(5, 0.2F);
        op->run({put(6, 5), norm, routing, output, true});
        return device.read_tensor(output);
      };
    });
  }
};

const std::vector<LargeCase> kCases{{"fp8_channel", 0.26}, {"fp8_block", 0.26}, {"int8", 0.08},
                                    {"int8_block", 0.08},  {"awq", 0.05},       {"mxfp4", 0.05},
                                    {"nvfp4", 0.05},       {"nf4", 0.05},       {"q6_k", 0.05}};

INSTANTIATE_TEST_SUITE_P(, LargeQuantized,
                         testing::Combine(testing::ValuesIn(kCases),
                                          testing::ValuesIn(cuda_targets())),
                         TestName());

TEST_P(LargeQuantized, ASiluGateMayHandItsOutputToTheNextProduct) {
  check_network(Gate::kSilu);
}

TEST_P(LargeQuantized, AGeluGateMayHandItsOutputToTheNextProduct) {
  check_network(Gate::kGeluTanh);
}

TEST_P(LargeQuantized, OutputsOfAnyWidthAreWrittenAndNothingElse) {
  constexpr int kInputs = 904;
  for (const int outputs : {1001, 2056}) {
    expect_as_reference({8, 20, 70, 700, 2100}, [&](Device& device, int max_rows) {
      const std::shared_ptr op =
          device->bind_linear({device->load_matrix({{weight(outputs, kInputs, 1)}}),
                               device->load_floats(noise(1, outputs)), max_rows});
      device->finish_loading();
      return [=, &device](int rows) {
        const DType dtype = device->activation_dtype();
        const Tensor output =
            device.blank_tensor(outputs % 2 == 0 ? dtype : DType::kF32, rows, outputs);
        op->run({device.put_tensor(repeated(noise(2, kPeriod * kInputs), rows), dtype, kInputs, 8),
                 {},
                 output});
        return device.read_tensor(output);
      };
    });
  }
}

TEST_P(LargeQuantized, ExpertsTakeBiasesAndAClampedGate) {
  check_experts({.limit = 2, .slope = 1.702F, .up_offset = 1}, false);
}

TEST_P(LargeQuantized, ExpertsMayHaveNoGate) {
  check_experts({.kind = Activation::Kind::kRelu2}, false);
}

TEST_P(LargeQuantized, OneProductOfExpertsMayBePlain) {
  check_experts({}, true);
}

TEST_P(LargeQuantized, ExpertsThatAreElsewhereAddNothing) {
  check_experts({}, /*plain_down=*/false, /*first_expert=*/3);
}

}  // namespace
}  // namespace sapwood
