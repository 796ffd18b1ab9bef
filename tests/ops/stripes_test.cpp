// Dealing a stripe's results out to the ranks. The cases of attention test their merge.
#include "ops/device.h"

namespace sapwood {
namespace {

using Stripes = TargetTest;
SAPWOOD_ON_ALL_TARGETS(Stripes);

TEST_P(Stripes, DealEachRankItsHeadsFromTheFirstRankRound) {
  constexpr int kRanks = 4;
  constexpr int kFirstRank = 3;
  constexpr int kTokens = 5;
  constexpr int kHeads = 3;
  constexpr int kWidth = kHeads * 512;
  Device device(GetParam(), {.max_tokens = kTokens});
  const auto op = device->bind_merge();
  device->finish_loading();
  const DType dtype = device->activation_dtype();
  const Floats partials = noise(1, kTokens * kRanks * kWidth);
  const Floats log_totals = noise(2, kTokens * kRanks * kHeads);
  const DealArguments arguments{device.put_tensor(partials, dtype, kRanks * kWidth, 8),
                                device.put_tensor(log_totals, DType::kF32, kRanks * kHeads, 1),
                                device.blank_tensor(dtype, kRanks * kTokens, kWidth),
                                device.blank_tensor(DType::kF32, kRanks * kTokens, kHeads),
                                kFirstRank};
  op->run(arguments);

  const auto dealt = [&](const Floats& whole, int width) {
    Floats rows;
    for (int turn = 0; turn < kRanks; ++turn) {
      for (int token = 0; token < kTokens; ++token) {
        const auto first = whole.begin() + (token * kRanks + (kFirstRank + turn) % kRanks) * width;
        rows.insert(rows.end(), first, first + width);
      }
    }
    return rows;
  };
  EXPECT_EQ(device.read_tensor(arguments.dealt_partials), dealt(partials, kWidth));
  EXPECT_EQ(device.read_tensor(arguments.dealt_log_totals), dealt(log_totals, kHeads));
}

}  // namespace
}  // namespace sapwood
