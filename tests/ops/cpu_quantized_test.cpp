// What the CPU promises of quantized products beyond their values.
#include <cmath>

#include "backend/cpu/packed_matrix.h"
#include "ops/device.h"
#include "support/quantized.h"

namespace sapwood {
namespace {

std::vector<Target> every_instruction_set() {
  std::vector<Target> targets = cpu_targets();
  for (const Target& target : integer_targets()) {
    targets.push_back(target);
  }
  return targets;
}

Floats multiply(const Target& target, const WeightSource& weight, std::span<const float> input,
                int threads = 1) {
  const int inputs = static_cast<int>(weight.columns());
  const int rows = static_cast<int>(input.size()) / inputs;
  Device device(target, {.threads = threads});
  const auto op = device->bind_linear({device->load_matrix({{weight}}), nullptr, rows});
  device->finish_loading();
  const Tensor output = device.blank_tensor(DType::kF32, rows, static_cast<int>(weight.rows()));
  op->run({device.put_tensor(input, DType::kF32, inputs), {}, output});
  return device.read_tensor(output);
}

Floats exact_product(const WeightSource& weight, std::span<const float> input) {
  return multiply(reference_target(DType::kF32), weight, input);
}

using CpuQuantized = TargetTest;
INSTANTIATE_TEST_SUITE_P(, CpuQuantized, testing::ValuesIn(every_instruction_set()), TestName());

TEST_P(CpuQuantized, ARowIsTheSameInAnyBatchOnAnyThreads) {
  constexpr int kInputs = 608;
  constexpr int kOutputs = 300;
  const Floats values = noise(1, 300 * kInputs);
  for (const char* format : {"q8_0", "q4_k", "q6_k", "nvfp4", "iq4_xs", "fp8_block", "nf4"}) {
    const WeightSource weight = random_quantized(format, kOutputs, kInputs, 2);
    const Floats alone = multiply(GetParam(), weight, std::span(values).last(kInputs));
    for (const int64_t rows : {2, 11, 300}) {
      const Floats all =
          multiply(GetParam(), weight, std::span(values).last(rows * kInputs), 1 + rows % 3);
      EXPECT_EQ(Floats(all.end() - kOutputs, all.end()), alone) << format << ", " << rows;
    }
  }
}

TEST_P(CpuQuantized, WeightsTakeAboutTheirStoredSize) {
  constexpr int kSize = 4096;
  for (const auto& [name, format] : named_formats()) {
    double stored_bits = 0;
    for (const Field field : kFields) {
      stored_bits += format.grid(field).blocks(kSize) * element_bits(format.grid(field).element);
    }
    Device device(GetParam(), {.threads = 1});
    const auto matrix = device->load_matrix({{random_quantized(name, kSize, kSize, 1)}});
    EXPECT_LE(static_cast<const cpu::PackedMatrix&>(*matrix).bytes(),
              1.04 * kSize * stored_bits / 8)
        << name;
  }
}

TEST_P(CpuQuantized, RowsMayEndAnywhere) {
  for (const char* format : {"q2_k", "awq", "nvfp4", "int8", "fp8_block"}) {
    for (const int inputs : {8, 45, 530}) {
      const WeightSource weight = random_quantized(format, 33, inputs, 1);
      const Floats input = noise(2, int64_t{3} * inputs);
      EXPECT_TRUE(all_close(multiply(GetParam(), weight, input), exact_product(weight, input), 33,
                            GetParam().dtype == DType::kF32 ? 1e-4 : 0.025))
          << format << ", " << inputs;
    }
  }
}

// Rounded to 8 bits, the small inputs would be zeros beside the large one, whose weights are zero.
TEST_P(CpuQuantized, InputsThatAskForBfloat16AreNotRoundedFurther) {
  constexpr int kInputs = 1120;
  constexpr int kOutputs = 40;
  for (const char* name : {"q4_0", "q5_0", "q8_0", "mxfp4"}) {
    QuantizedWeight codes = *random_quantized(name, kOutputs, kInputs, 1).quantized;
    codes.format.inputs = {Element::kBF16};
    codes.read = [format = codes.format, read = codes.read](int64_t first, int64_t rows,
                                                            const FieldPointers& out) {
      read(first, rows, out);
      const int zeros = format.zero * (format.has_nibbles() ? 0x11 : 1);
      const int64_t block_bytes = format.row_bytes(Field::kCodes, 32);
      for (int64_t block = 0; block < rows * kInputs / 32; ++block) {
        out[Field::kCodes][block * block_bytes] = zeros;
      }
    };
    const WeightSource weight = WeightSource::from_quantized(name, {kOutputs, kInputs}, codes);
    for (const int64_t rows : {1, 19}) {
      Floats input = noise(2, rows * kInputs);
      for (size_t index = 0; index < input.size(); index += 32) {
        input[index] = 1024;
      }
      EXPECT_TRUE(all_close(multiply(GetParam(), weight, input), exact_product(weight, input),
                            kOutputs, 0.025))
          << name << ", " << rows;
    }
  }
}

TEST_P(CpuQuantized, TheLargestCodesAndInputsDoNotSaturate) {
  constexpr int kInputs = 64;
  for (const char* name : {"q4_0", "q5_0", "q6_k", "q8_0", "mxfp4", "iq4_nl"}) {
    for (const uint8_t byte : {0x00, 0x77, 0x7f, 0x80, 0xff}) {
      QuantizedWeight codes = *random_quantized(name, 16, kInputs, 1).quantized;
      codes.read = [byte, format = codes.format, read = codes.read](int64_t first, int64_t rows,
                                                                    const FieldPointers& out) {
        read(first, rows, out);
        const int mask = format.has_nibbles() ? 255 : (1 << element_bits(format.code)) - 1;
        std::fill_n(out[Field::kCodes], rows * format.row_bytes(Field::kCodes, kInputs),
                    byte & mask);
      };
      const WeightSource weight = WeightSource::from_quantized(name, {16, kInputs}, codes);
      Floats input(kInputs, 1);
      input.resize(2 * kInputs, -1);
      EXPECT_TRUE(
          all_close(multiply(GetParam(), weight, input), exact_product(weight, input), 16, 4e-3))
          << name << ", " << int{byte};
    }
  }
}

TEST_P(CpuQuantized, ZerosGiveZerosAndANaNSpoilsOnlyItsRow) {
  constexpr int kInputs = 96;
  constexpr int kOutputs = 32;
  Floats input(2 * kInputs);
  input[kInputs + 50] = NAN;
  const Floats output = multiply(GetParam(), random_quantized("q4_k", kOutputs, kInputs, 1), input);
  for (int column = 0; column < kOutputs; ++column) {
    EXPECT_EQ(output[column], 0);
    EXPECT_TRUE(std::isnan(output[kOutputs + column]));
  }
}

TEST_P(CpuQuantized, TransposedWeightsStayQuantized) {
  for (const int run : {Grid::kAll, 16, 128}) {
    const WeightFormat format = {.code = Element::kI8, .scales = {Element::kF32, 1, run}};
    Device device(GetParam(), {.threads = 1});
    const auto matrix = device->load_matrix({{random_weight("keys", {512, 128}, format, 1)}});
    EXPECT_LE(static_cast<const cpu::PackedMatrix&>(*matrix).bytes(), 1.25 * 512 * 128) << run;
  }
}

}  // namespace
}  // namespace sapwood
