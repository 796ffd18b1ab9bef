#include "exec/micro_batches.h"

#include <algorithm>

namespace sapwood {
namespace {

// The stages then idle for less than a fifth of a step. More would only read the weights more
// often.
constexpr int kMostPerStage = 4;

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
      shape.rows += 1;
      shape.tokens += taken;
      shape.single_rows += taken == 1 ? 1 : 0;
      shape.longest_row = std::max(shape.longest_row, taken);
      rest = {rest.slot, rest.first_token + taken, rest.token_count - taken, rest.start + taken};
    }
  }
}

}  // namespace sapwood
