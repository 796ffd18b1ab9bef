#include "exec/buckets.h"

#include <algorithm>
#include <bit>

#include "base/arithmetic.h"

namespace sapwood {
namespace {

constexpr int kMostMixedPrompts = 7;

int single_row_bucket(int rows) {
  return rows <= 4 ? round_up(rows, 4)
                   : static_cast<int>(std::bit_ceil<unsigned>(std::max(rows, 16)));
}

}  // namespace

int graph_bucket(int rows, int most_rows) {
  const int spacing = rows <= 4 ? 1 : rows <= 8 ? 2 : rows <= 512 ? 8 : 32;
  return std::min(round_up(rows, spacing), most_rows);
}

std::optional<BatchShape> mixed_bucket(const BatchShape& shape, int most_rows, int most_tokens) {
  const int prompts = shape.rows - shape.single_rows;
  if (prompts == 0 || prompts > kMostMixedPrompts) {
    return std::nullopt;
  }
  const int single_rows = single_row_bucket(shape.single_rows);
  const int padded_prompts = prompts == 1 ? 2 : kMostMixedPrompts + 1;
  const int prompt_tokens =
      shape.tokens - shape.single_rows + kLeastPaddingTokens * (padded_prompts - prompts);
  const int rows = single_rows + padded_prompts;
  const int tokens = round_up(single_rows + prompt_tokens, kMixedTokenSpacing);
  if (rows > most_rows || tokens > most_tokens) {
    return std::nullopt;
  }
  return BatchShape{.rows = rows,
                    .tokens = tokens,
                    .single_rows = single_rows,
                    .longest_row = tokens - single_rows,
                    .sampled_rows = rows};
}

}  // namespace sapwood
