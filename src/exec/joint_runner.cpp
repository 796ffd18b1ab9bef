#include "exec/joint_runner.h"

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "base/log.h"

namespace sapwood {
namespace {

constexpr int kLeastTokensToCut = 4;

// What a group tells the others of its step.
struct Counts {
  std::array<int32_t, 2> tokens{};  // by half
  int32_t longest_row = 0;

  Tensor message() { return Tensor::dense(this, DType::kU8, 1, sizeof(Counts)); }
};

}  // namespace

std::array<MicroBatch, 2> halve_batch(std::span<const BatchRow> rows, double least_share,
                                      BatchRow* pieces) {
  const int tokens = rows.back().first_token + rows.back().token_count;
  const auto middle = std::ranges::min_element(
      rows, {}, [&](const BatchRow& row) { return std::abs(tokens - 2 * row.first_token); });
  const int smaller = std::min(middle->first_token, tokens - middle->first_token);

  std::array<MicroBatch, 2> halves{};
  const auto [first, second] = std::pair(std::span(&halves[0], 1), std::span(&halves[1], 1));
  if (smaller < least_share * tokens && tokens >= kLeastTokensToCut) {
    cut_batch(rows, halves, pieces);
  } else if (smaller == 0) {
    cut_batch(rows, first, pieces);
  } else {
    const auto before = static_cast<int>(middle - rows.begin());
    cut_batch(rows.first(before), first, pieces);
    cut_batch(rows.subspan(before), second, pieces + before);
    halves[1].first_row = before;
  }
  halves[1].first_token = halves[0].shape.tokens;
  return halves;
}

JointRunner::JointRunner(const Model& model, const StepResources& resources,
                         const PackingLimits& limits, int64_t activation_bytes, int width,
                         MemoryPlan& memory)
    : model_(model), resources_(resources), limits_(limits) {
  if (!resources.assembly.mesh.traffic.overlaps_two_batches) {
    return;
  }
  const int tokens = limits.step.step_tokens;
  const auto lay_out = [&](Arena arena) {
    second_arena_ = {arena.allocate<std::byte>(activation_bytes), activation_bytes};
    for (Derived& derived : derived_) {
      derived = {arena.allocate<TokenId>(tokens), arena.allocate<int32_t>(tokens),
                 arena.allocate<int32_t>(tokens), arena.allocate<int32_t>(tokens)};
    }
    pieces_ = arena.allocate<BatchRow>(limits.step.slots + 2);
    hidden_ = arena.allocate(DType::kF32, tokens, width);
    return arena.used_bytes();
  };
  memory_ = memory.allocate("second batch", lay_out(Arena()));
  lay_out(memory_.arena());
  turns_.emplace();
}

Tensor JointRunner::forward(Step& step) {
  const Batch& batch = step.batch();
  std::array<MicroBatch, 2> halves{};
  if (batch.rows[0].slot != limits_.spare_slot().value) {  // or the group is idle
    halves[0].shape = batch.shape;
    if (turns_) {
      halves = halve_batch(std::span(batch.rows, batch.shape.rows),
                           step.mesh().traffic.least_batch_share, pieces_);
    }
  }
  exchange_counts(step, halves);
  if (std::ranges::max(passes_[1].tokens) > 0) {
    return overlap(step, halves);
  }
  step.join(passes_[0]);
  return model_.forward(step);
}

void JointRunner::exchange_counts(Step& step, const std::array<MicroBatch, 2>& halves) {
  const Team team = step.mesh().counterparts(step.mesh().attention_ranks());
  Counts own{{halves[0].shape.tokens, halves[1].shape.tokens}, step.batch().shape.longest_row};
  std::vector<Counts> all(team.size);
  std::vector<Tensor> received(team.size);
  std::ranges::transform(all, received.begin(), &Counts::message);
  step.exchange(team, std::vector(team.size, own.message()), received);

  for (int half = 0; half < 2; ++half) {
    JointPass& pass = passes_[half] = {};
    for (const Counts& group : all) {
      pass.tokens.push_back(group.tokens[half]);
      pass.most_tokens = std::max({pass.most_tokens, group.tokens[0], group.tokens[1]});
      pass.has_prompts |= group.longest_row > 1;
    }
  }
}

// The whole batch has begun, so a row that continues now has a known token and position.
Batch JointRunner::batch_of(const Batch& whole, const MicroBatch& half, const Derived& derived) {
  Batch batch = whole;
  batch.tokens = derived.tokens;
  batch.positions = derived.positions;
  batch.token_slots = derived.token_slots;
  batch.row_lengths = derived.row_lengths;
  if (half.shape.tokens == 0) {
    padding_ = {.slot = limits_.spare_slot().value, .token_count = 1};
    batch.shape = {.rows = 1, .tokens = 1, .single_rows = 1, .longest_row = 1};
    batch.rows = &padding_;
    batch.fed_tokens = whole.tokens;
    return batch;
  }
  for (BatchRow& piece : std::span(pieces_ + half.first_row, half.shape.rows)) {
    piece.start = whole.positions[half.first_token + piece.first_token];
  }
  batch.shape = half.shape;
  batch.rows = pieces_ + half.first_row;
  batch.fed_tokens = whole.tokens + half.first_token;
  return batch;
}

// The first half is never behind, so the second finds the start of a cut sequence in the cache.
Tensor JointRunner::overlap(Step& step, const std::array<MicroBatch, 2>& halves) {
  log_debug("overlapping batches of {} and {} tokens", halves[0].shape.tokens,
            halves[1].shape.tokens);
  const std::array batches = {batch_of(step.batch(), halves[0], derived_[0]),
                              batch_of(step.batch(), halves[1], derived_[1])};
  std::array arenas = {step.arena(), second_arena_};
  arenas[0].rewind(0);  // the whole step has no use for its angles
  turns_->run([&](int half) {
    const auto& [shape, first_row, first_token] = halves[half];
    passes_[half].turns = &*turns_;
    Step own(resources_, batches[half], arenas[half], /*ledger=*/nullptr, first_token);
    own.join(passes_[half]);
    const Tensor hidden = model_.forward(own);
    own.copy(hidden, hidden_.row_range(first_token, shape.tokens));
  });
  return hidden_.row_range(0, step.batch().shape.tokens);
}

}  // namespace sapwood
