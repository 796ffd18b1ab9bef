#include "exec/packing.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "base/check.h"

namespace sapwood {
namespace {

int fed_count(const StepRow& row) {
  return std::max(row.token_count, 1);
}

// The last token of a row that samples predicts the sample, so the scored ones end before it.
void write_scored_tokens(const StepRow& row, const TokenId* fed, int first_token, int32_t* rows,
                         TokenId* targets) {
  const int first_scored = row.token_count - row.scored_count - (row.samples ? 1 : 0);
  for (int score = 0; score < row.scored_count; ++score) {
    const int token = first_scored + score;
    rows[score] = first_token + token;
    targets[score] = token + 1 < row.token_count ? fed[token + 1] : row.next_prompt_token;
  }
}

}  // namespace

Pace Pace::of(const StepPlan& plan, int graph_rows) {
  const auto all_feed = [&](int most_tokens) {
    return std::ranges::all_of(plan.rows, [=](const StepRow& row) {
      return row.token_count <= most_tokens && row.samples;
    });
  };
  return {.rows = static_cast<int>(plan.rows.size()),
          .tokens =
              std::transform_reduce(plan.rows.begin(), plan.rows.end(), 0, std::plus(), fed_count),
          .graph_rows = graph_rows,
          .decodes = all_feed(1),
          .continues = all_feed(0)};
}

void PackedStep::pack(const StepPlan& plan, std::span<const PageBinding> bindings, Arena staging,
                      const Pace& pace, const RoundShape& round) {
  id_ = plan.id;
  sizes_ = {.bindings = static_cast<int>(bindings.size()), .round = round};
  order_rows(plan);
  count(plan);
  unpadded_ = sizes_.shape;
  pad(pace);
  if (limits_.mixed_graph_tokens > 0) {
    pad_mixed(plan);
  }
  sizes_.micro_batches.resize(count_parts(pace));

  const Upload upload(staging, sizes_);
  write_rows(plan, upload);
  write_padding(upload);
  if (!sizes_.micro_batches.empty()) {
    cut(upload);
  }
  if (sizes_.watched_count > 0) {
    write_watched(plan, upload);
  }
  *upload.binding_count = sizes_.bindings;
  std::ranges::copy(bindings, upload.bindings);
}

// Kernels trust their indexes, so a bad plan has to stop here.
void PackedStep::check(const StepRow& row) const {
  SAPWOOD_CHECK(row.slot.valid() && row.slot.value < limits_.step.slots);
  SAPWOOD_CHECK(row.token_count >= 0 && row.start >= 0);
  SAPWOOD_CHECK(row.start + fed_count(row) <= limits_.step.context_tokens);
  SAPWOOD_CHECK(row.scored_count == 0 ||
                row.scored_count + (row.samples ? 1 : 0) <= row.token_count);
  SAPWOOD_CHECK(row.top_count >= 0 && row.top_count <= LogprobsWanted::kMaxTop);
  SAPWOOD_CHECK(row.watched_count >= 0 && row.watched_count <= LogprobsWanted::kMaxWatched);
}

void PackedStep::order_rows(const StepPlan& plan) {
  receipts_.clear();
  order_.clear();
  int plan_tokens = 0;
  int plan_watched = 0;
  for (const StepRow& row : plan.rows) {
    check(row);
    if (fed_count(row) == 1) {
      order_.push_back(receipts_.size());
    }
    receipts_.push_back({
        .slot = row.slot,
        .generation = row.generation,
        .first_plan_token = plan_tokens,
        .scored_count = row.scored_count,
        .top_count = std::min(row.top_count, limits_.vocabulary),
        .first_plan_watched = plan_watched,
        .watched_count = row.watched_count,
        .wants_logprob = row.samples && row.wants_logprob,
        .wants_state = row.samples && row.wants_state,
    });
    plan_tokens += row.token_count;
    plan_watched += row.watched_count;
  }
  SAPWOOD_CHECK(plan_tokens == plan.tokens.size() && plan_watched == plan.watched.size());

  for (int index = 0; order_.size() < plan.rows.size(); ++index) {
    if (fed_count(plan.rows[index]) > 1) {
      order_.push_back(index);
    }
  }
}

// Also numbers each row's sample and scores.
void PackedStep::count(const StepPlan& plan) {
  BatchShape& shape = sizes_.shape;
  for (const int index : order_) {
    const StepRow& row = plan.rows[index];
    Receipt& receipt = receipts_[index];
    receipt.first_token = shape.tokens;
    shape.add_row(fed_count(row));
    if (row.samples) {
      receipt.sample = shape.sampled_rows++;
    }
    if (receipt.wants_logprob) {
      if (sizes_.scored_samples == 0) {
        sizes_.first_scored_sample = first_sample(receipt);
      }
      sizes_.scored_samples = sizes_.samples() - sizes_.first_scored_sample;
    }
    receipt.first_score = sizes_.scored_tokens;
    sizes_.scored_tokens += row.scored_count;
    sizes_.top_count = std::max(sizes_.top_count, receipt.top_count);
    sizes_.watched_count = std::max(sizes_.watched_count, row.watched_count);
    sizes_.state_width = receipt.wants_state ? limits_.state_width : sizes_.state_width;
    sizes_.is_adjusted |= row.is_adjusted();
  }
  SAPWOOD_CHECK(shape.rows <= limits_.step.slots && shape.tokens <= limits_.step.step_tokens);
}

void PackedStep::pad(const Pace& pace) {
  BatchShape& shape = sizes_.shape;
  fits_graph_ = pace.fits_graph();
  const bool keeps_pace = fits_graph_ || sizes_.round.depth > 0;
  if (keeps_pace || shape.rows == 0) {
    const int rows = keeps_pace ? pace.padded_rows() : 1;
    shape = {
        .rows = rows,
        .tokens = rows,
        .single_rows = rows,
        .longest_row = 1,
        .sampled_rows = keeps_pace ? rows : 0,
    };
  }
}

// A graph scores no prompt, and would wait for all restored pages before its first layer.
void PackedStep::pad_mixed(const StepPlan& plan) {
  const std::optional<BatchShape> bucket =
      mixed_bucket(unpadded_, limits_.graph_rows, limits_.mixed_graph_tokens);
  if (!bucket || sizes_.scored_tokens > 0 || !plan.restores.empty()) {
    return;
  }
  fits_graph_ = true;
  sizes_.shape = *bucket;
  for (const int index : order().subspan(unpadded_.single_rows)) {
    receipts_[index].first_token += bucket->single_rows - unpadded_.single_rows;
  }
}

int PackedStep::count_parts(const Pace& pace) const {
  if (sizes_.round.depth == 0) {
    return limits_.micro_batches(std::max(sizes_.shape.tokens, pace.tokens));
  }
  const int parts = std::min(limits_.micro_batches(sizes_.samples()), sizes_.shape.rows);
  return limits_.cuts_rounds && parts > 1 ? parts : 0;
}

// Only the device knows the rows of a round, so it writes their pieces.
void PackedStep::cut(const Upload& upload) {
  const BatchShape& shape = sizes_.shape;
  if (sizes_.round.depth > 0) {
    cut_round(shape.rows, sizes_.round.width, sizes_.micro_batches);
    return;
  }
  const BatchRow padding{.slot = limits_.spare_slot().value, .token_count = 1};
  cut_and_pad(std::span(upload.rows, shape.rows), padding, sizes_.micro_batches, upload.pieces);
  upload.fed_tokens[shape.tokens] = 0;
}

void PackedStep::write_rows(const StepPlan& plan, const Upload& upload) const {
  const int padded_singles = sizes_.shape.single_rows - unpadded_.single_rows;
  for (int place = 0; place < unpadded_.rows; ++place) {
    const StepRow& row = plan.rows[order_[place]];
    const Receipt& receipt = receipts_[order_[place]];
    const int batch_row = place + (place < unpadded_.single_rows ? 0 : padded_singles);
    const int token = receipt.first_token;
    const TokenId* fed = plan.tokens.data() + receipt.first_plan_token;
    const int start = row.token_count == 0 ? BatchRow::kContinues : row.start;
    upload.rows[batch_row] = {row.slot.value, token, fed_count(row), start};
    std::copy_n(fed, row.token_count, upload.fed_tokens + token);
    upload.next_tokens[batch_row] = row.samples ? -1 : row.next_prompt_token;
    if (row.samples) {
      upload.sampled[receipt.sample] = {batch_row, row.sampling};
    }
    write_scored_tokens(row, fed, token, upload.scored_rows + receipt.first_score,
                        upload.scored_targets + receipt.first_score);
  }
}

// Padding follows the single rows, and any prompts. Its last row takes up the spare tokens.
void PackedStep::write_padding(const Upload& upload) const {
  const BatchShape& shape = sizes_.shape;
  const auto write = [&](int row, int first_token, int tokens) {
    upload.rows[row] = {limits_.spare_slot().value, first_token, tokens, /*start=*/0};
    std::fill_n(upload.fed_tokens + first_token, tokens, 0);
    upload.next_tokens[row] = 0;
  };
  for (int row = unpadded_.single_rows; row < shape.single_rows; ++row) {
    write(row, row, 1);
  }
  const int padded_singles = shape.single_rows - unpadded_.single_rows;
  int token = unpadded_.tokens + padded_singles;
  for (int row = unpadded_.rows + padded_singles; row < shape.rows; ++row) {
    write(row, token, row + 1 < shape.rows ? kLeastPaddingTokens : shape.tokens - token);
    token += kLeastPaddingTokens;
  }
  // Without prompts, a row's index is its token's and its sample's too.
  for (int sample = unpadded_.sampled_rows; sample < shape.sampled_rows; ++sample) {
    const int row = shape.single_rows == shape.rows ? sample : shape.rows - 1;
    upload.sampled[sample] = {row, {.temperature = 0}};
  }
}

// A row that watches fewer tokens than another is padded with token 0.
void PackedStep::write_watched(const StepPlan& plan, const Upload& upload) const {
  std::fill_n(upload.watched, sizes_.all_watched(), 0);
  for (const Receipt& receipt : receipts_) {
    const auto write = [&](int score) {
      std::copy_n(plan.watched.data() + receipt.first_plan_watched, receipt.watched_count,
                  upload.watched + sizes_.watched(score));
    };
    for (int index = 0; index < receipt.scored_count; ++index) {
      write(prompt_score(receipt, index));
    }
    for (int node = 0; receipt.wants_logprob && node < sizes_.round.width; ++node) {
      write(sample_score(first_sample(receipt) + node));
    }
  }
}

TokenScore PackedStep::read_score(const Download& download, const Receipt& receipt,
                                  int score) const {
  const Candidate* candidates =
      score < sizes_.scored_samples
          ? download.sample_scores + sizes_.candidates(score)
          : download.prompt_scores + sizes_.candidates(score - sizes_.scored_samples);
  const float* watched = download.watched + sizes_.watched(score);
  return {.token = candidates->token,
          .logprob = candidates->logprob,
          .top = {candidates + 1, candidates + 1 + receipt.top_count},
          .watched = {watched, watched + receipt.watched_count}};
}

// Adds it to the result's last row.
void PackedStep::read_sample(const Download& download, const Receipt& receipt, int sample,
                             StepResult& result) const {
  RowResult& row = result.rows.back();
  row.token_count += 1;
  result.tokens.push_back(download.tokens[sample]);
  if (receipt.wants_logprob) {
    row.output.push_back(read_score(download, receipt, sample_score(sample)));
  }
  if (receipt.wants_state) {
    const auto* state = download.states.row<float>(sample);
    row.states.insert(row.states.end(), state, state + sizes_.state_width);
  }
}

StepResult PackedStep::unpack(Arena staging) const {
  const Download download(staging, sizes_);
  StepResult result{.id = id_};
  result.rows.reserve(receipts_.size());
  result.tokens.reserve(sizes_.shape.sampled_rows);
  for (const Receipt& receipt : receipts_) {
    RowResult& row = result.rows.emplace_back(RowResult{receipt.slot, receipt.generation});
    for (int score = 0; score < receipt.scored_count; ++score) {
      row.prompt.push_back(read_score(download, receipt, prompt_score(receipt, score)));
    }
    const int first = first_sample(receipt);
    for (int index = 0; receipt.sample >= 0 && index < sizes_.round.width; ++index) {
      if (const int node = index == 0 ? 0 : download.paths[first + index]; node >= 0) {
        read_sample(download, receipt, first + node, result);
      }
    }
    row.drafted_tokens = sizes_.round.width - 1;
  }
  return result;
}

}  // namespace sapwood
