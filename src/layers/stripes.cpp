#include "layers/stripes.h"

#include <vector>

namespace sapwood {
namespace {

constexpr int kRowAlignmentWords = 4;

// The same bytes as another type. Copies and gathers of float32 keep their bits.
Tensor viewed_as(DType dtype, Tensor tensor) {
  const int64_t old_bytes = element_bytes(tensor.dtype);
  const int64_t new_bytes = element_bytes(dtype);
  return {tensor.data, dtype, tensor.rows, static_cast<int>(tensor.columns * old_bytes / new_bytes),
          tensor.stride * old_bytes / new_bytes};
}

}  // namespace

Stripes::Stripes(const Builder& builder, int heads)
    : team_(builder.mesh().neighbours(builder.mesh().context_ranks)),
      stripe_{builder.mesh().in_context().index, team_.size},
      heads_(heads),
      page_rows_(builder.page_tokens() / stripe_.ranks),
      merge_(builder.bind_merge()) {}

Tensor Stripes::gather(Step& step, Tensor part, Tensor common) const {
  const Tensor whole = step.activations(stripe_.ranks * part.columns + common.columns);
  const Tensor words = viewed_as(DType::kF32, whole);
  const Tensor own = viewed_as(DType::kF32, part);
  const int gathered = stripe_.ranks * own.columns;
  if (common.columns > 0) {
    step.copy(viewed_as(DType::kF32, common),
              words.column_range(gathered, words.columns - gathered));
  }
  if (own.columns > 0) {
    step.copy(own, words.column_range(stripe_.index * own.columns, own.columns));
    step.all_gather(team_, words.column_range(0, gathered), own.columns);
  }
  return whole;
}

// A message has a row for each token: the outputs of the receiver's heads, then their log totals.
// Those that leave come first in the mailbox, then this rank's to itself, then those that arrive.
void Stripes::merge(Step& step, const Partials& partials, Tensor output) const {
  const auto [own, ranks] = stripe_;
  const int tokens = output.rows;
  const int words = viewed_as(DType::kF32, output).columns;
  const Tensor mailbox = step.arena().allocate(DType::kF32, (2 * ranks - 1) * tokens,
                                               round_up(words + heads_, kRowAlignmentWords));
  const auto messages = [&](int first) {
    const Tensor rows = mailbox.row_range(first * tokens, stripe_.ranks * tokens);
    return Partials{viewed_as(output.dtype, rows.column_range(0, words)),
                    rows.column_range(words, heads_)};
  };
  const Partials dealt = messages(0);
  step.run(*merge_, DealArguments{partials.outputs, partials.log_totals, dealt.outputs,
                                  dealt.log_totals, (own + 1) % ranks});

  std::vector<Tensor> sent(ranks);
  std::vector<Tensor> received(ranks);
  for (int turn = 0; turn + 1 < ranks; ++turn) {
    const int rank = (own + 1 + turn) % ranks;
    sent[rank] = mailbox.row_range(turn * tokens, tokens);
    received[rank] = mailbox.row_range((ranks + turn) * tokens, tokens);
  }
  step.exchange(team_, sent, received);
  const Partials arrived = messages(ranks - 1);
  step.run(*merge_, arrived.outputs, arrived.log_totals, output);
}

}  // namespace sapwood
