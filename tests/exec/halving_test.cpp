#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <utility>
#include <vector>

#include "exec/micro_batches.h"

namespace sapwood {
namespace {

using Place = std::pair<int, int>;  // a token's slot and position

std::vector<BatchRow> rows_of(const std::vector<int>& lengths) {
  std::vector<BatchRow> rows;
  int tokens = 0;
  for (const int length : lengths) {
    rows.push_back({static_cast<int>(rows.size()), tokens, length, /*start=*/100});
    tokens += length;
  }
  return rows;
}

void list_tokens(std::span<const BatchRow> rows, std::vector<Place>& places) {
  const size_t first = places.size();
  for (const BatchRow& row : rows) {
    EXPECT_EQ(row.first_token, places.size() - first);
    for (int token = 0; token < row.token_count; ++token) {
      places.emplace_back(row.slot, row.start + token);
    }
  }
}

std::pair<int, int> sizes_of_halves(const std::vector<int>& lengths, double least_share) {
  std::vector<BatchRow> pieces(lengths.size() + 2);
  const auto [first, second] = halve_batch(rows_of(lengths), least_share, pieces.data());
  return {first.shape.tokens, second.shape.tokens};
}

TEST(Halving, ASequenceIsCutOnlyIfNoBoundaryIsEvenEnough) {
  EXPECT_EQ(sizes_of_halves({1, 1, 1, 1}, 0.48), std::pair(2, 2));
  EXPECT_EQ(sizes_of_halves({49, 51}, 0.48), std::pair(49, 51));
  EXPECT_EQ(sizes_of_halves({47, 53}, 0.48), std::pair(50, 50));
  EXPECT_EQ(sizes_of_halves({10, 20, 70}, 0.25), std::pair(30, 70));
  EXPECT_EQ(sizes_of_halves({100}, 0), std::pair(100, 0));
  EXPECT_EQ(sizes_of_halves({1}, 0.48), std::pair(1, 0));
}

TEST(Halving, HalvesAreBatchesThatHoldEveryTokenInOrder) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 2000; ++trial) {
    std::vector<int> lengths(1 + random() % 5);
    std::ranges::generate(lengths, [&] { return 1 + random() % 6; });
    std::ranges::partition(lengths, [](int length) { return length == 1; });
    const std::vector<BatchRow> rows = rows_of(lengths);
    std::vector<Place> expected;
    list_tokens(rows, expected);

    std::vector<BatchRow> pieces(rows.size() + 2);
    std::vector<Place> found;
    for (const MicroBatch& half : halve_batch(rows, 0.1 * (trial % 6), pieces.data())) {
      const std::span own(pieces.data() + half.first_row, half.shape.rows);
      EXPECT_EQ(half.first_token, found.size());
      list_tokens(own, found);
      for (int row = 0; row < half.shape.rows; ++row) {
        EXPECT_EQ(own[row].token_count == 1, row < half.shape.single_rows);
      }
    }
    ASSERT_EQ(found, expected);
  }
}

}  // namespace
}  // namespace sapwood
