// Tokens on their way between ranks, on every back end. One rank unpacks its own outbox.
#include "ops/parcels.h"

#include <algorithm>
#include <numeric>

#include "ops/device.h"

namespace sapwood {
namespace {

using Ids = std::vector<int32_t>;

constexpr int32_t kSpareSlot = 9;

enum class Way : uint8_t { kGather, kCounts, kRooms };

struct Load {
  ParcelSpec spec;  // a code of kNone stands for the activation type
  Way way;
  Floats rows;
  Ids experts;
  Floats weights;
  int room = 0;       // with kRooms
  Ids token_slots{};  // if some tokens are padding
};

// Places that no token took have zeros for their rows and weights.
struct Delivery {
  Ids counts;
  Ids arrived_counts;
  Floats rows;
  Ids experts;
  Floats weights;
  Floats sums;  // of answers that are their row's number
};

Floats numbered_rows(int rows, int width) {
  Floats values(int64_t{rows} * width);
  std::ranges::generate(values, [&, index = 0]() mutable { return index++ / width; });
  return values;
}

Delivery deliver(Load load, const Target& target) {
  Device device(target, {});
  const DType dtype = device->activation_dtype();
  auto& [width, slots, code] = load.spec.format;
  if (code == Element::kNone) {
    code = dtype == DType::kF32 ? Element::kF32 : Element::kBF16;
  }
  const ParcelSpec& spec = load.spec;
  const auto ops = device->bind_parcels(spec);
  device->finish_loading();

  const int count = static_cast<int>(load.rows.size()) / width;
  const RoutedTokens own{device.put_tensor(load.rows, dtype, width, /*gap=*/8),
                         {device.put(load.experts), device.put(load.weights)},
                         load.token_slots.empty() ? nullptr : device.put(load.token_slots),
                         kSpareSlot};
  const int most = std::max(count, load.room) * spec.groups;
  const int bytes = spec.format.bytes();
  const Tensor box =
      Tensor::dense(device.put(Ids(int64_t{most} * bytes / 4, -1)), DType::kU8, most, bytes);
  Addresses addresses{.room = count};
  Delivery delivery{.counts = Ids(spec.ranks(), count)};
  if (load.way != Way::kGather) {
    addresses = {device.zeros<int32_t>(most), device.zeros<int32_t>(spec.ranks()), load.room};
    ops->address(own, addresses, box);
    ops->read_counts(addresses.counts, delivery.counts);
  }
  ops->pack(own, addresses, box);

  const int answers = load.room > 0 ? load.room * spec.ranks()
                                    : std::reduce(delivery.counts.begin(), delivery.counts.end());
  const int places = answers / spec.group_ranks;
  const RoutedTokens arrived{
      device.put_tensor(Floats(int64_t{places} * width), dtype, width, /*gap=*/8),
      {device.zeros<int32_t>(places * slots), device.zeros<float>(places * slots)}};
  auto* arrived_counts = device.zeros<int32_t>(spec.groups);
  ops->unpack(box.row_range(0, places), load.room, arrived_counts, arrived);
  delivery.arrived_counts = device.read(arrived_counts, spec.groups);
  delivery.rows = device.read_tensor(arrived.rows);
  delivery.experts = device.read(arrived.routing.experts, places * slots);
  delivery.weights = device.read(arrived.routing.weights, places * slots);

  const Tensor sums = device.put_tensor(load.rows, DType::kF32, width, /*gap=*/8);
  ops->clear(sums.row_range(0, count / 2));
  const DType answer_dtype = slots > 0 && answers <= 256 ? dtype : DType::kF32;  // and so exact
  ops->combine(device.put_tensor(numbered_rows(answers, width), answer_dtype, width), addresses,
               sums);
  delivery.sums = device.read_tensor(sums);
  return delivery;
}

Floats first_column(const Floats& rows, int width) {
  Floats column;
  for (size_t index = 0; index < rows.size(); index += width) {
    column.push_back(rows[index]);
  }
  return column;
}

using ParcelRule = TargetTest;
SAPWOOD_ON_ALL_TARGETS(ParcelRule);

// Three groups of two ranks hold two experts each, and nobody chooses those of the second.
Load three_tokens(Way way, int room) {
  return {{{8, 2, Element::kNone}, 6, 3, 2},
          way,
          numbered_rows(3, 8),
          {1, 0, 5, 0, 4, 5},
          {1, 2, 3, 4, 5, 6},
          room};
}

TEST_P(ParcelRule, ATokenGoesToAGroupOnce) {
  const Delivery delivery = deliver(three_tokens(Way::kCounts, 0), GetParam());
  EXPECT_EQ(delivery.counts, (Ids{2, 2, 0, 0, 2, 2}));
  EXPECT_EQ(first_column(delivery.rows, 8), (Floats{0, 1, 1, 2}));
  EXPECT_EQ(delivery.experts, (Ids{1, 0, 5, 0, 5, 0, 4, 5}));
  EXPECT_EQ(delivery.weights, (Floats{1, 2, 3, 4, 3, 4, 5, 6}));
  EXPECT_EQ(first_column(delivery.sums, 8), (Floats{0 + 2, 1 + 1 + 3 + 4 + 6, 2 + 5 + 7}));
}

TEST_P(ParcelRule, PlacesThatAreNotTakenHaveNoExperts) {
  constexpr int32_t kNo = kNoExpert;
  const Delivery delivery = deliver(three_tokens(Way::kRooms, 3), GetParam());
  EXPECT_EQ(delivery.arrived_counts, (Ids{2, 0, 2}));
  EXPECT_EQ(delivery.experts,
            (Ids{1, 0, 5, 0, kNo, kNo, kNo, kNo, kNo, kNo, kNo, kNo, 5, 0, 4, 5, kNo, kNo}));
  EXPECT_EQ(first_column(delivery.sums, 8), (Floats{0 + 3, 1 + 1 + 4 + 12 + 15, 2 + 13 + 16}));
}

TEST_P(ParcelRule, PaddingStaysOrGoesWithNoExperts) {
  Load load = three_tokens(Way::kCounts, 0);
  load.token_slots = {4, kSpareSlot, 0};
  EXPECT_EQ(deliver(load, GetParam()).experts, (Ids{1, 0, 4, 5}));
  load.way = Way::kGather;
  load.spec.groups = 1;
  EXPECT_EQ(deliver(load, GetParam()).experts, (Ids{1, 0, kNoExpert, kNoExpert, 4, 5}));
}

struct ParcelCase {
  std::string name;
  ParcelSpec spec;
  Way way;
  int tokens;
};

const std::vector<ParcelCase> kParcelCases = {
    {"dense", {{72, 0, Element::kNone}, 0, 1, 3}, Way::kGather, 5},
    {"gathered_fp4", {{2072, 3, Element::kE2M1}, 16, 1, 4}, Way::kGather, 9},
    {"counted_fp8", {{2120, 8, Element::kE4M3}, 256, 8, 1}, Way::kCounts, 21},
    {"many_tokens", {{8, 2, Element::kNone}, 7, 3, 2}, Way::kCounts, 2100},
    {"many_groups", {{40, 32, Element::kE2M1}, 150, 70, 1}, Way::kCounts, 6},
    {"rooms", {{2056, 4, Element::kNone}, 60, 6, 2}, Way::kRooms, 11},
    {"rooms_fp8", {{128, 1, Element::kE4M3}, 40, 40, 1}, Way::kRooms, 4},
    {"idle", {{128, 2, Element::kNone}, 8, 4, 1}, Way::kRooms, 0},
};

// Some blocks are far smaller than others, and some are zero.
Delivery run_case(const ParcelCase& test, const Target& target) {
  const auto [width, slots, code] = test.spec.format;
  Load load{test.spec,
            test.way,
            noise(1, int64_t{test.tokens} * width, 3),
            Ids(int64_t{test.tokens} * slots),
            noise(2, int64_t{test.tokens} * slots),
            test.way == Way::kRooms ? test.tokens + 2 : 0};
  for (size_t index = 0; index < load.rows.size(); ++index) {
    load.rows[index] *= index / 256 % 5 == 4 ? 0 : index / 32 % 3 == 0 ? 0x1p-5F : 1;
  }
  std::ranges::generate(load.experts, [&, pair = 0]() mutable {
    return static_cast<int32_t>(random_bits(3, pair++) % test.spec.experts);
  });
  return deliver(load, target);
}

using Parcels = CaseTest<ParcelCase>;
SAPWOOD_CASES_ON_FAST_TARGETS(Parcels, kParcelCases);

TEST_P(Parcels, MatchTheReference) {
  const Delivery& expected = reference_result(run_case);
  const Delivery actual = run_case(test_case(), target());
  EXPECT_EQ(actual.counts, expected.counts);
  EXPECT_EQ(actual.arrived_counts, expected.arrived_counts);
  EXPECT_EQ(actual.experts, expected.experts);
  EXPECT_EQ(actual.weights, expected.weights);
  EXPECT_EQ(actual.sums, expected.sums);
  // The same codes, whose values may then be rounded to bfloat16.
  EXPECT_TRUE(all_close(actual.rows, expected.rows, test_case().spec.format.width, 4e-3));
}

}  // namespace
}  // namespace sapwood
