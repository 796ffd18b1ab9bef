// Cuts a batch into runs of tokens that go through the layers one after another. A long row is cut
// too, and its pieces then follow each other as the chunks of a prompt do.
#pragma once

#include <span>
#include <vector>

#include "ops/batch.h"

namespace sapwood {

struct MicroBatch {
  BatchShape shape;     // samples nothing
  int first_row = 0;    // among the pieces
  int first_token = 0;  // in the whole batch
};

// How many keep a pipeline busy, if each has at least `least_tokens`. 0 stands for the whole batch.
int count_micro_batches(int tokens, int least_tokens, int stages);

// Gives the micro-batches about equal numbers of tokens, which must be at least 4. Writes the rows
// of each, whose tokens are numbered from 0, to `pieces`. That has room for `rows` and one more for
// each micro-batch.
void cut_batch(std::span<const BatchRow> rows, std::span<MicroBatch> micro_batches,
               BatchRow* pieces);

}  // namespace sapwood
