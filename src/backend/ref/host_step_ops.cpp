#include "backend/ref/host_step_ops.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "ops/adjustment.h"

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
    const int source = indices != nullptr ? indices[row] : row;
    std::copy_n(input.row<float>(source), output.columns, output.row<float>(row));
  }
}

void HostStepOps::adjust(const Batch& batch, const Adjustments& adjustments, Tensor logits,
                         Tensor adjusted) const {
  for (int index = 0; index < logits.rows; ++index) {
    adjust_row(batch, adjustments, index, logits, adjusted);
  }
}

void HostStepOps::adjust_row(const Batch& batch, const Adjustments& adjustments, int index,
                             Tensor logits, Tensor adjusted) {
  const AdjustedRow& row = adjustments.rows[index];
  auto* values = adjusted.row<float>(index);
  std::copy_n(logits.row<float>(index), logits.columns, values);
  if (const Penalties penalties = batch.sampled[index].sampling.penalties; penalties.any()) {
    const int slot = batch.rows[batch.sampled[index].row].slot;
    Tally* tallies = adjustments.tallies + int64_t{slot} * adjustments.tally_stride;
    if (row.counts_last_token != 0) {
      Tally& tally = tallies[batch.state.last_tokens[slot]];
      tally = count_once_more(tally);
    }
    for (TokenId token = 0; token < logits.columns; ++token) {
      values[token] = penalize(values[token], tallies[token], penalties);
    }
    for (const TokenId token : std::span(adjustments.lineages + index * adjustments.lineage_tokens,
                                         adjustments.lineage_tokens)) {
      if (token >= 0) {
        const Tally tally = count_lineage(adjustments, index, token, tallies[token]);
        values[token] = penalize(logits.row<float>(index)[token], tally, penalties);
      }
    }
  }
  for (const auto& [token, bias] : std::span(adjustments.biases + row.first_bias, row.bias_count)) {
    values[token] += bias;
  }
  if (row.mask >= 0) {
    const uint32_t* mask = adjustments.masks + int64_t{row.mask} * adjustments.mask_words;
    for (TokenId token = 0; token < logits.columns; ++token) {
      values[token] = mask_allows(mask, token) ? values[token] : -INFINITY;
    }
  }
}

void HostStepOps::score_watched(Tensor logits, const Candidate* scores, int top_count,
                                const TokenId* watched, int width, float* logprobs) const {
  for (int64_t row = 0; row < logits.rows; ++row) {
    const auto* values = logits.row<float>(row);
    const Candidate& known = scores[row * (1 + top_count)];
    for (int64_t entry = row * width; entry < (row + 1) * width; ++entry) {
      logprobs[entry] = known.logprob + (values[watched[entry]] - values[known.token]);
    }
  }
}

}  // namespace sapwood::ref
