// Cuts a batch into runs of tokens that go through the layers one after another. A long row is cut
// too, and its pieces then follow each other as the chunks of a prompt do.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "format/cache_layout.h"
#include "ops/batch.h"

namespace sapwood {

struct MicroBatch {
  BatchShape shape;     // samples nothing
  int first_row = 0;    // among the pieces
  int first_token = 0;  // in the whole batch
};

// Of a part that has no tokens of its own, and runs one row of padding.
inline constexpr BatchShape kPaddingShape{
    .rows = 1, .tokens = 1, .single_rows = 1, .longest_row = 1};

// How many keep a pipeline busy, if each has at least `least_tokens`. 0 stands for the whole batch.
int count_micro_batches(int tokens, int least_tokens, int stages);

// Gives the micro-batches about equal numbers of tokens, which must be at least 4. Writes the rows
// of each, whose tokens are numbered from 0, to `pieces`. That has room for `rows` and one more for
// each micro-batch.
void cut_batch(std::span<const BatchRow> rows, std::span<MicroBatch> micro_batches,
               BatchRow* pieces);

// As `cut_batch`, for any number of tokens, since an attention group must run as many micro-batches
// as the busiest. Those left over are the `padding` row, whose token follows the batch's last.
void cut_and_pad(std::span<const BatchRow> rows, const BatchRow& padding,
                 std::span<MicroBatch> micro_batches, BatchRow* pieces);

// Cuts between two rows if the smaller half then has at least `least_share` of the tokens, and else
// in the middle. The second half is empty if there is nothing to cut. See `cut_batch`.
std::array<MicroBatch, 2> halve_batch(std::span<const BatchRow> rows, double least_share,
                                      BatchRow* pieces);

// Recurrent layers keep their inputs for the end of a round, which takes its rows as one batch.
bool can_cut_rounds(const CacheLayout& layout);
// Cuts the pass that verifies `rows` trees of `width` tokens between its rows, larger parts first.
void cut_round(int rows, int width, std::span<MicroBatch> micro_batches);

// A micro-batch as a batch of its own. It has these `rows`, and advances these `lengths`.
Batch part_of(const Batch& whole, const MicroBatch& part, const BatchRow* rows, int32_t* lengths);

}  // namespace sapwood
