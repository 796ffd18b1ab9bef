#include "exec/joint_runner.h"

#include <algorithm>
#include <vector>

#include "base/log.h"
#include "ops/speculation/tasks.h"

namespace sapwood {
namespace {

constexpr int kMorePieces = 3;  // than rows: the padding row, and one for each half

// What a group tells the others of its packed step.
struct Counts {
  std::array<int32_t, 2> tokens{};  // by half
  int32_t longest_row = 0;
};

// By attention group.
template <class Message>
std::vector<Message> hear_from_groups(const Assembly& assembly, Message own) {
  const Team team = assembly.mesh.counterparts(assembly.mesh.attention_ranks());
  std::vector<Message> all(team.size, own);
  if (team.size > 1) {
    const auto bytes_of = [](Message& message) {
      return Tensor::dense(&message, DType::kU8, 1, sizeof(Message));
    };
    std::vector<Tensor> received(team.size);
    std::ranges::transform(all, received.begin(), bytes_of);
    assembly.comm->among(team).on_host().exchange(std::vector(team.size, bytes_of(own)), received);
  }
  return all;
}

}  // namespace

JointRunner::JointRunner(Backend& backend, const Runner& runner, StepResources& resources,
                         const PackingLimits& limits, MemoryPlan& memory)
    : backend_(backend), runner_(runner), resources_(resources), limits_(limits) {
  if (!resources.assembly.mesh.traffic.overlaps_two_batches) {
    return;
  }
  memory_ = memory.allocate("second batch", lay_out(Arena()));
  lay_out(memory_.arena());
  courier_.emplace(backend, memory, "rows of two batches",
                   (runner.limits().step_rows + kMorePieces) * int64_t{sizeof(BatchRow)});
  turns_.emplace(backend.is_host() ? nullptr : &backend);
}

int64_t JointRunner::lay_out(Arena arena) {
  const RunnerLimits& limits = runner_.limits();
  const int tokens = limits.step_tokens;
  const int64_t bytes = runner_.activation_bytes();
  halves_[0].arena = runner_.activations();
  halves_[1].arena = {arena.allocate<std::byte>(bytes), bytes};
  for (Half& half : halves_) {
    half.derived = {arena.allocate<TokenId>(tokens), arena.allocate<int32_t>(tokens),
                    arena.allocate<int32_t>(tokens), arena.allocate<int32_t>(tokens)};
  }
  lengths_ = arena.allocate<int32_t>(limits.slots);
  detached_rows_ = arena.allocate<BatchRow>(limits.step_rows);
  padding_token_ = arena.allocate<TokenId>(1);
  hidden_ = arena.allocate(DType::kF32, tokens, runner_.state_width());
  return arena.used_bytes();
}

Pace JointRunner::agree(const Pace& own) const {
  const std::vector<Pace> all = hear_from_groups(resources_.assembly, own);
  const auto busiest = std::ranges::max_element(all, {}, &Pace::rows);
  return {.rows = busiest->rows,
          .tokens = std::ranges::max(all, {}, &Pace::tokens).tokens,
          .graph_rows = std::ranges::min(all, {}, &Pace::graph_rows).graph_rows,
          .busiest_group = static_cast<int>(busiest - all.begin()),
          .decodes = std::ranges::all_of(all, &Pace::decodes),
          .continues = std::ranges::all_of(all, &Pace::continues)};
}

// The passes of a round have many shapes, but the same ones in every group.
void JointRunner::prepare(const PackedStep& packed, const BatchRow* rows) {
  const StepSizes& sizes = packed.sizes();
  is_cut_ = false;
  whole_ = halves_[0].pass = halves_[1].pass = {.spare_slot = limits_.spare_slot().value};
  resources_.joint = &whole_;
  micro_passes_.clear();
  if (sizes.round.depth > 0) {
    return;
  }
  const bool is_idle = !packed.has_rows() && !packed.fits_graph();
  halves_[0].part = {.shape = is_idle ? BatchShape() : sizes.shape};
  halves_[1].part = {};
  if (turns_) {
    cut(std::span(rows, is_idle ? 0 : sizes.shape.rows));
  }
  count_tokens(packed);
  if (resources_.assembly.mesh.attention_groups == 1) {
    whole_ = {.spare_slot = whole_.spare_slot};  // so its draft is free to run passes of any shape
  } else if (packed.fits_graph()) {
    log_debug("the groups replay graphs of {} rows", sizes.shape.rows);
  } else {
    count_micro_tokens(sizes.micro_batches);
  }
  if (is_cut_) {
    log_debug("overlapping batches of {} and {} tokens", halves_[0].part.shape.tokens,
              halves_[1].part.shape.tokens);
  }
}

void JointRunner::cut(std::span<const BatchRow> rows) {
  const int64_t count = std::ssize(rows) + kMorePieces;
  auto* pieces = courier_->open().allocate<BatchRow>(count);
  pieces[0] = {.slot = limits_.spare_slot().value, .token_count = 1};
  if (!rows.empty()) {
    const double least_share = resources_.assembly.mesh.traffic.least_batch_share;
    const std::array parts = halve_batch(rows, least_share, pieces + 1);
    halves_[0].part = parts[0];
    halves_[1].part = parts[1];
  }
  courier_->send(count * int64_t{sizeof(BatchRow)});
}

void JointRunner::count_tokens(const PackedStep& packed) {
  const Counts own{{halves_[0].part.shape.tokens, halves_[1].part.shape.tokens},
                   packed.sizes().shape.longest_row};
  const Assembly& assembly = resources_.assembly;
  const std::vector<Counts> all = packed.fits_graph()
                                      ? std::vector(assembly.mesh.attention_groups, own)
                                      : hear_from_groups(assembly, own);
  for (const auto& [tokens, longest_row] : all) {
    is_cut_ |= tokens[1] > 0;
    whole_.add_group(tokens[0] + tokens[1], tokens[0] + tokens[1], longest_row);
    for (int half = 0; half < 2; ++half) {
      halves_[half].pass.add_group(tokens[half], std::ranges::max(tokens), longest_row);
    }
  }
}

void JointRunner::count_micro_tokens(std::span<const MicroBatch> parts) {
  for (const MicroBatch& part : parts) {
    JointPass& pass = micro_passes_.emplace_back(JointPass{.spare_slot = whole_.spare_slot});
    for (const BatchShape& shape : hear_from_groups(resources_.assembly, part.shape)) {
      pass.add_group(shape.tokens, shape.tokens, shape.longest_row);
    }
  }
}

Tensor JointRunner::forward(const Batch& whole) {
  backend_.copy(whole.state.lengths, lengths_, sizeof(int32_t) * whole.state.slots);
  const auto* padding = courier_->destination().allocate<BatchRow>(1);
  const auto rows_of = [&](const MicroBatch& part) {
    return part.shape.tokens > 0 ? padding + 1 + part.first_row : padding;
  };
  return overlap(whole, {rows_of(halves_[0].part), rows_of(halves_[1].part)});
}

bool JointRunner::can_cut_round(const BatchShape& shape) const {
  return turns_ && shape.rows > 1 && limits_.cuts_rounds;
}

Tensor JointRunner::verify(const Batch& whole, const SpeculationOp& op, Ledger& ledger) {
  const int width = whole.shape.longest_row;
  std::array<MicroBatch, 2> parts;
  cut_round(whole.shape.rows, width, parts);
  const int most_rows = parts[0].shape.rows;
  for (int index = 0; index < 2; ++index) {
    Half& half = halves_[index];
    half.part = parts[index];
    half.pass = {
        .spare_slot = whole_.spare_slot,
        .tokens = std::vector(resources_.assembly.mesh.attention_groups, half.part.shape.tokens),
        .most_tokens = most_rows * width};
  }
  log_debug("verifying in batches of {} and {} rows", most_rows, halves_[1].part.shape.rows);
  op.run(DetachRows{whole.rows + most_rows, halves_[1].part.shape.rows, detached_rows_});
  return overlap(whole, {whole.rows, detached_rows_}, &ledger);
}

Batch JointRunner::batch_of(const Batch& whole, const Half& half, const BatchRow* rows) const {
  Batch batch = part_of(whole, half.part, rows, lengths_);
  if (batch.shape.tokens == 0) {
    batch.shape = kPaddingShape;
    batch.fed_tokens = padding_token_;
  }
  batch.tokens = half.derived.tokens;
  batch.positions = half.derived.positions;
  batch.token_slots = half.derived.token_slots;
  batch.row_lengths = half.derived.row_lengths;
  return batch;
}

// The first half is never behind, so the second finds the start of a cut sequence in the cache.
// What a pass defers is done for all rows, so only one half notes it.
Tensor JointRunner::overlap(const Batch& whole, const std::array<const BatchRow*, 2>& rows,
                            Ledger* ledger) {
  turns_->run([&](int index) {
    Half& half = halves_[index];
    half.pass.turns = &*turns_;
    const Batch batch = batch_of(whole, half, rows[index]);
    Arena arena = half.arena;
    Step step(resources_, batch, arena, index == 0 ? ledger : nullptr, half.part.first_token);
    step.join(half.pass);
    const Tensor hidden = runner_.model().forward(step);
    if (const int tokens = half.part.shape.tokens; tokens > 0) {
      step.copy(hidden, hidden_.row_range(half.part.first_token, tokens));
    }
  });
  return hidden_.row_range(0, whole.shape.tokens);
}

}  // namespace sapwood
