#include "backend/ref/host_step_ops.h"

#include <algorithm>
#include <span>

namespace sapwood::ref {

void HostStepOps::begin(const Batch& batch) const {
  const SlotState& state = batch.state;
  for (const PageBinding& binding : std::span(batch.bindings, *batch.binding_count)) {
    state.page_table(binding.group, binding.slot.value)[binding.index] = binding.page.value;
  }
  for (int index = 0; index < batch.shape.rows; ++index) {
    const BatchRow& row = batch.rows[index];
    const bool continues = row.start == BatchRow::kContinues;
    const int start = continues ? state.lengths[row.slot] : row.start;
    for (int offset = 0; offset < row.token_count; ++offset) {
      const int token = row.first_token + offset;
      batch.tokens[token] = continues ? state.last_tokens[row.slot] : batch.fed_tokens[token];
      batch.positions[token] = start + offset;
      batch.token_slots[token] = row.slot;
    }
    batch.row_lengths[index] = start + row.token_count;
    state.lengths[row.slot] = start + row.token_count;
  }
  for (int index = 0; index < batch.shape.sampled_rows; ++index) {
    const BatchRow& row = batch.rows[batch.sampled[index].row];
    batch.sampled_tokens[index] = row.first_token + row.token_count - 1;
  }
}

void HostStepOps::gather(Tensor input, const int32_t* indices, Tensor output) const {
  for (int row = 0; row < output.rows; ++row) {
    std::copy_n(input.row<float>(indices[row]), output.columns, output.row<float>(row));
  }
}

}  // namespace sapwood::ref
