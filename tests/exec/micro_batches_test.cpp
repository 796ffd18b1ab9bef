#include "exec/micro_batches.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <utility>

namespace sapwood {
namespace {

using Fed = std::vector<std::pair<int, int>>;  // the slot and position of each token

void feed(const BatchRow& row, Fed& fed) {
  for (int offset = 0; offset < row.token_count; ++offset) {
    fed.emplace_back(row.slot, row.start + offset);
  }
}

void expect_faithful_cut(const std::vector<int>& lengths) {
  std::vector<BatchRow> rows;
  Fed whole;
  for (const int length : lengths) {
    rows.push_back({static_cast<int>(rows.size()), static_cast<int>(whole.size()), length, 100});
    feed(rows.back(), whole);
  }
  std::vector<MicroBatch> parts(count_micro_batches(std::ssize(whole), 4, /*stages=*/2));
  std::vector<BatchRow> pieces(rows.size() + parts.size());
  cut_batch(rows, parts, pieces.data());

  Fed cut;
  for (const auto& [shape, first_row, first_token] : parts) {
    EXPECT_GT(shape.rows, 0);
    for (int index = 0; index < shape.rows; ++index) {
      const BatchRow& piece = pieces.at(first_row + index);
      EXPECT_EQ(first_token + piece.first_token, cut.size());
      EXPECT_EQ(piece.token_count == 1, index < shape.single_rows);
      feed(piece, cut);
    }
    EXPECT_EQ(first_token + shape.tokens, cut.size());
  }
  EXPECT_EQ(cut, whole);
}

TEST(MicroBatches, FeedEveryTokenOnceInOrderWithSingleRowsFirst) {
  for (int singles = 0; singles < 12; ++singles) {
    for (int first = 2; first < 12; ++first) {
      for (int last = 4; last < 24; ++last) {
        std::vector<int> lengths(singles, 1);
        lengths.insert(lengths.end(), {first, 2, last});
        expect_faithful_cut(lengths);
      }
    }
  }
}

TEST(MicroBatches, ThatASmallBatchCannotFillAreThePaddingRow) {
  const std::vector<BatchRow> rows = {{.slot = 3, .token_count = 9}};
  std::vector<MicroBatch> parts(4);
  std::vector<BatchRow> pieces(rows.size() + parts.size());
  cut_and_pad(rows, {.slot = 7, .token_count = 1}, parts, pieces.data());
  std::vector<std::array<int, 3>> found(parts.size());
  std::ranges::transform(parts, found.begin(), [&](const MicroBatch& part) {
    return std::array{pieces.at(part.first_row).slot, part.first_token, part.shape.tokens};
  });
  EXPECT_EQ(found, (decltype(found){{3, 0, 4}, {3, 4, 5}, {7, 9, 1}, {7, 9, 1}}));
}

TEST(MicroBatches, AreMadeOnlyOfLargeStepsInAPipeline) {
  EXPECT_EQ(count_micro_batches(127, 64, 2), 0);
  EXPECT_EQ(count_micro_batches(128, 64, 2), 2);
  EXPECT_EQ(count_micro_batches(4096, 64, 2), 8);
  EXPECT_EQ(count_micro_batches(4096, 64, 1), 0);
}

}  // namespace
}  // namespace sapwood
