#include "layers/stripes.h"

#include <vector>

namespace sapwood {

Stripes::Stripes(const Builder& builder, int heads)
    : team_(builder.mesh().neighbours(builder.mesh().context_ranks)),
      stripe_{builder.mesh().in_context().index, team_.size},
      heads_(heads),
      page_rows_(builder.page_tokens() / stripe_.ranks),
      merge_(builder.bind_merge()) {}

Tensor Stripes::gather(Step& step, Tensor part, int spare_columns) const {
  const Tensor whole = step.floats(stripe_.ranks * part.columns + spare_columns);
  if (const Portion own{stripe_.index * part.columns, part.columns}; own.count > 0) {
    step.copy(part, whole.column_range(own.first, own.count));
    step.all_gather(team_, whole.column_range(0, whole.columns - spare_columns), own.count);
  }
  return whole;
}

// A message has a row for each token: the outputs of the receiver's heads, then their log totals.
void Stripes::merge(Step& step, const Partials& partials, Tensor output) const {
  const int tokens = output.rows;
  const int width = output.columns;
  const auto mailbox = [&] {
    return step.arena().allocate(DType::kF32, stripe_.ranks * tokens, width + heads_);
  };
  const Tensor outgoing = mailbox();
  const Tensor incoming = mailbox();
  std::vector<Tensor> sent(stripe_.ranks);
  std::vector<Tensor> received(stripe_.ranks);
  for (int rank = 0; rank < stripe_.ranks; ++rank) {
    const bool is_own = rank == stripe_.index;
    const Tensor message = (is_own ? incoming : outgoing).row_range(rank * tokens, tokens);
    step.copy(partials.outputs.column_range(rank * width, width), message.column_range(0, width));
    step.copy(partials.log_totals.column_range(rank * heads_, heads_),
              message.column_range(width, heads_));
    if (!is_own) {
      sent[rank] = message;
      received[rank] = incoming.row_range(rank * tokens, tokens);
    }
  }
  step.exchange(team_, sent, received);
  step.run(*merge_, incoming.column_range(0, width), incoming.column_range(width, heads_), output);
}

}  // namespace sapwood
