#include "exec/adjuster.h"

#include <algorithm>

#include "ops/adjustment.h"

namespace sapwood {
namespace {

// Enough rows to fill a GPU.
constexpr int kTurnRows = 128;

// A step that starts more penalized sequences than this waits for the device in between.
constexpr int kStagedTallyRows = 64;

constexpr int kMaxRowBiases = Request::kMaxBiases + Request::kMaxStopTokens;

}  // namespace

Adjuster::Adjuster(Backend& backend, const StepOps& ops, const PackingLimits& limits,
                   MemoryPlan& memory)
    : backend_(backend),
      ops_(ops),
      vocabulary_(limits.vocabulary),
      mask_words_(ceil_div(vocabulary_, 32)),
      tally_stride_(32 * mask_words_),
      fence_(backend.make_fence()) {
  const int slots = limits.step.slots;
  const auto lay_out_memory = [&](Arena arena) {
    tallies_ = arena.allocate<Tally>(int64_t{slots} * tally_stride_);
    adjusted_ = arena.allocate(DType::kF32, std::min(limits.samples, kTurnRows), vocabulary_);
    return arena.used_bytes();
  };
  memory_ = memory.allocate("penalties", lay_out_memory(Arena()));
  lay_out_memory(memory_.arena());
  const Counts most{limits.samples, slots * kMaxRowBiases, limits.samples};
  message_ = memory.allocate("masks and biases", lay_out(Arena(), most).bytes);
}

Adjuster::Message Adjuster::lay_out(Arena arena, const Counts& counts) const {
  return {.rows = arena.allocate<AdjustedRow>(counts.rows),
          .biases = arena.allocate<TokenBias>(counts.biases),
          .masks = arena.allocate<uint32_t>(int64_t{counts.masks} * mask_words_),
          .bytes = arena.used_bytes()};
}

void Adjuster::prepare(const StepPlan& plan, const PackedStep& packed) {
  take_staging();
  stage_rows(plan, packed);
  restart_tallies(plan);
}

void Adjuster::take_staging() {
  std::rotate(stagings_.begin(), stagings_.begin() + 1, stagings_.end());
  if (Staging& staging = stagings_.front(); !staging.tallies) {
    staging.message = {backend_.allocate_staging(message_.bytes), message_.bytes};
    staging.tallies = backend_.allocate_staging(sizeof(Tally) * kStagedTallyRows * tally_stride_);
  }
}

void Adjuster::stage_rows(const StepPlan& plan, const PackedStep& packed) {
  const int width = packed.sizes().round.width;
  counts_ = {.rows = packed.sizes().samples(), .biases = static_cast<int>(plan.biases.size())};
  const Message message = lay_out(stagings_.front().message.arena(), counts_);
  std::fill_n(message.rows, counts_.rows, AdjustedRow());
  std::ranges::copy(plan.biases, message.biases);
  for (const TokenBias& bias : plan.biases) {
    check(bias.token);
  }
  turn_is_adjusted_.assign(ceil_div(counts_.rows, kTurnRows), false);
  int first_bias = 0;
  for (int index = 0; index < std::ssize(plan.rows); ++index) {
    if (const StepRow& row = plan.rows[index]; row.is_adjusted()) {
      const int first = packed.sample_of(index);
      for (int sample = first; sample < first + width; ++sample) {
        message.rows[sample] = {.mask = row.masked ? counts_.masks++ : -1,
                                .first_bias = first_bias,
                                .bias_count = row.bias_count,
                                .counts_last_token = row.history_count == 0 && width == 1 ? 1 : 0};
        turn_is_adjusted_[sample / kTurnRows] = true;
      }
      first_bias += row.bias_count;
    }
  }
  SAPWOOD_CHECK(first_bias == counts_.biases);
}

void Adjuster::restart_tallies(const StepPlan& plan) {
  const TokenId* history = plan.histories.data();
  int64_t staged_rows = 0;
  for (const StepRow& row : plan.rows) {
    if (row.history_count == 0) {
      continue;
    }
    if (staged_rows == kStagedTallyRows) {
      fence_->place();
      fence_->wait();
      staged_rows = 0;
    }
    Tally* tallies =
        reinterpret_cast<Tally*>(stagings_.front().tallies.get()) + staged_rows++ * tally_stride_;
    std::fill_n(tallies, tally_stride_, 0);
    for (int position = 0; position < row.history_count; ++position, ++history) {
      check(*history);
      Tally& tally = tallies[*history];
      tally = position < row.history_prompt_count ? kInPrompt : count_once_more(tally);
    }
    backend_.upload(tallies, tallies_ + int64_t{row.slot.value} * tally_stride_,
                    sizeof(Tally) * tally_stride_);
  }
}

// Kernels trust their indexes.
void Adjuster::check(TokenId token) const {
  SAPWOOD_CHECK(token >= 0 && token < vocabulary_);
}

std::span<uint32_t> Adjuster::masks() const {
  return {lay_out(stagings_.front().message.arena(), counts_).masks,
          static_cast<size_t>(counts_.masks) * mask_words_};
}

void Adjuster::sample(Batch batch, Tensor logits, TokenId* tokens, const TokenId* lineages,
                      int lineage_tokens) {
  const Message message = lay_out(message_.arena(), counts_);
  backend_.upload(stagings_.front().message.buffer.get(), message_.buffer.get(), message.bytes);
  const SampledRow* sampled = batch.sampled;
  for (int first = 0; first < counts_.rows; first += kTurnRows) {
    const int rows = std::min(kTurnRows, counts_.rows - first);
    batch.sampled = sampled + first;
    batch.shape.sampled_rows = rows;
    Tensor drawn = logits.row_range(first, rows);
    if (turn_is_adjusted_[first / kTurnRows]) {
      const Adjustments adjustments{.rows = message.rows + first,
                                    .biases = message.biases,
                                    .masks = message.masks,
                                    .tallies = tallies_,
                                    .mask_words = mask_words_,
                                    .tally_stride = tally_stride_,
                                    .lineages = lineages + first * lineage_tokens,
                                    .lineage_tokens = lineage_tokens};
      ops_.adjust(batch, adjustments, drawn, adjusted_.row_range(0, rows));
      drawn = adjusted_.row_range(0, rows);
    }
    ops_.sample(batch, drawn, tokens + first);
  }
}

}  // namespace sapwood
