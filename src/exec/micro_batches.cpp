#include "exec/micro_batches.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "base/arithmetic.h"

namespace sapwood {
namespace {

// The stages then idle for less than a fifth of a step. More would only read the weights more
// often.
constexpr int kMostPerStage = 4;
constexpr int kLeastTokens = 4;  // that `cut_batch` takes for each

}  // namespace

int count_micro_batches(int tokens, int least_tokens, int stages) {
  const int count = least_tokens > 0 ? std::min(tokens / least_tokens, kMostPerStage * stages) : 0;
  return stages > 1 && count > 1 ? count : 0;
}

// Rows of one token come first in any batch, so no cut may leave a piece of one.
void cut_batch(std::span<const BatchRow> rows, std::span<MicroBatch> micro_batches,
               BatchRow* pieces) {
  const int64_t tokens = rows.back().first_token + rows.back().token_count;
  int index = 0;
  int piece_count = 0;
  micro_batches.front() = {};
  for (BatchRow rest : rows) {
    while (rest.token_count > 0) {
      const auto end = static_cast<int>(tokens * (index + 1) / std::ssize(micro_batches));
      const int room = end - rest.first_token;
      if (room < std::min(rest.token_count, 2)) {
        micro_batches[++index] = {.first_row = piece_count, .first_token = rest.first_token};
        continue;
      }
      const int taken = rest.token_count - room < 2 ? rest.token_count : room;
      BatchShape& shape = micro_batches[index].shape;
      pieces[piece_count++] = {rest.slot, shape.tokens, taken, rest.start};
      shape.add_row(taken);
      rest = {rest.slot, rest.first_token + taken, rest.token_count - taken, rest.start + taken};
    }
  }
}

void cut_and_pad(std::span<const BatchRow> rows, const BatchRow& padding,
                 std::span<MicroBatch> micro_batches, BatchRow* pieces) {
  const int tokens = rows.back().first_token + rows.back().token_count;
  const size_t filled = std::clamp<size_t>(tokens / kLeastTokens, 1, micro_batches.size());
  cut_batch(rows, micro_batches.first(filled), pieces);
  const auto last_piece = static_cast<int>(rows.size() + filled - 1);
  pieces[last_piece] = padding;
  std::ranges::fill(micro_batches.subspan(filled), MicroBatch{kPaddingShape, last_piece, tokens});
}

std::array<MicroBatch, 2> halve_batch(std::span<const BatchRow> rows, double least_share,
                                      BatchRow* pieces) {
  const int tokens = rows.back().first_token + rows.back().token_count;
  const auto middle = std::ranges::min_element(
      rows, {}, [&](const BatchRow& row) { return std::abs(tokens - 2 * row.first_token); });
  const int smaller = std::min(middle->first_token, tokens - middle->first_token);

  std::array<MicroBatch, 2> halves{};
  const auto [first, second] = std::pair(std::span(&halves[0], 1), std::span(&halves[1], 1));
  if (smaller < least_share * tokens && tokens >= kLeastTokens) {
    cut_batch(rows, halves, pieces);
  } else if (smaller == 0) {
    cut_batch(rows, first, pieces);
  } else {
    const auto before = static_cast<int>(middle - rows.begin());
    cut_batch(rows.first(before), first, pieces);
    cut_batch(rows.subspan(before), second, pieces + before);
    halves[1].first_row = before;
  }
  halves[1].first_token = halves[0].shape.tokens;
  return halves;
}

bool can_cut_rounds(const CacheLayout& layout) {
  return std::ranges::none_of(layout.groups, [](const CacheGroup& group) {
    return group.retention.kind == Retention::Kind::kSnapshot;
  });
}

void cut_round(int rows, int width, std::span<MicroBatch> micro_batches) {
  int first_row = 0;
  auto left = static_cast<int>(micro_batches.size());
  for (MicroBatch& part : micro_batches) {
    const int count = ceil_div(rows - first_row, left--);
    part = {{.rows = count, .tokens = count * width, .longest_row = width, .tentative = true},
            first_row,
            first_row * width};
    first_row += count;
  }
}

Batch part_of(const Batch& whole, const MicroBatch& part, const BatchRow* rows, int32_t* lengths) {
  Batch batch = whole;
  batch.shape = part.shape;
  batch.state.lengths = lengths;
  batch.rows = rows;
  batch.fed_tokens += part.first_token;
  if (whole.skipped != nullptr) {
    batch.skipped += part.first_token;
    batch.tree_positions += part.first_token;
  }
  return batch;
}

}  // namespace sapwood
