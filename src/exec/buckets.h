// The few shapes that steps are padded to, so that each graph serves many.
#pragma once

#include <optional>

#include "ops/batch.h"

namespace sapwood {

// Beyond this, even a small model keeps the GPU busy for longer than its launches take.
inline constexpr int kMostMixedTokens = 512;

// A padding row among the prompts feeds at least two tokens, or it would be a single row.
inline constexpr int kLeastPaddingTokens = 2;
inline constexpr int kMixedTokenSpacing = 32;
inline constexpr int kMostPaddingTokens = kLeastPaddingTokens + kMixedTokenSpacing - 1;

// The rows of the graph that serves `rows` decoding rows: 1, 2, 3, 4, 6, 8, 16, 24, ... up to
// `most_rows`.
int graph_bucket(int rows, int most_rows);

// For a step that feeds a few prompts, beside any single rows. The bucket has at least one more
// prompt, which takes up the spare tokens, and a sample for each row. Its `longest_row` is a bound.
std::optional<BatchShape> mixed_bucket(const BatchShape& shape, int most_rows, int most_tokens);

}  // namespace sapwood
