#include "exec/speculation/passes.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <optional>
#include <utility>

#include "exec/joint_runner.h"
#include "format/snapshot_interval.h"
#include "layers/relay.h"

namespace sapwood {
namespace {

constexpr int kMostPageArrays = 2;

BatchShape uniform_shape(int rows, int row_tokens) {
  return {.rows = rows,
          .tokens = rows * row_tokens,
          .single_rows = row_tokens == 1 ? rows : 0,
          .longest_row = row_tokens,
          .tentative = row_tokens > 1};
}

// Appends the arrays that make up the claim's pages.
void list_arrays(const CacheLayout& layout, const Assembly::Claim& claim, PlaneView view,
                 std::vector<RowPlane>& arrays) {
  std::vector<int> sizes = layout.groups[claim.group].planes[claim.plane].array_row_bytes;
  const int rows = claim.heads * layout.page_tokens;
  SAPWOOD_CHECK(sizes.size() <= kMostPageArrays);
  if (sizes.empty()) {
    sizes.push_back(static_cast<int>(view.page_bytes / rows));
  }
  for (const int row_bytes : sizes) {
    arrays.push_back({view, claim.group, claim.heads, row_bytes / 4});
    view.data += rows * row_bytes;
  }
}

void commit(const Ledger& ledger, Batch pass, const BatchRow* kept_rows) {
  pass.shape.tentative = false;
  pass.rows = kept_rows;
  for (const Ledger::Commit& deferred : ledger.commits) {
    deferred(pass);
  }
}

}  // namespace

SpeculationPasses::SpeculationPasses(Backend& backend, Drafter drafter,
                                     const SpeculationOptions& options, const Runner& runner,
                                     Adjuster& adjuster, StepResources& resources,
                                     MemoryPlan& memory)
    : backend_(backend),
      drafter_(std::move(drafter)),
      largest_(options.largest),
      longest_match_(options.longest_match),
      runner_(runner),
      adjuster_(adjuster),
      resources_(resources),
      page_shift_(std::countr_zero<unsigned>(resources.assembly.layout.page_tokens)),
      striped_paths_(resources, drafter_, largest_, runner.limits().logit_rows, memory) {
  memory_ = memory.allocate("drafts", lay_out(Arena()));
  lay_out(memory_.arena());
  allocate_activations(memory);
  resources.observer = has_head() ? this : nullptr;
}

// A round verifies at most as many tokens as there are rows of logits, and replays at most a
// step's.
int64_t SpeculationPasses::lay_out(Arena arena) {
  const RunnerLimits& limits = runner_.limits();
  const DraftTraits& traits = drafter_.traits;
  const int rows = limits.step_rows;
  const int64_t tokens = limits.logit_rows;
  round_ = {
      .lookahead = resources_.assembly.layout.lookahead,
      .pass = {.rows = arena.allocate<BatchRow>(rows),
               .tokens = arena.allocate<TokenId>(limits.step_tokens),
               .skipped = arena.allocate<uint64_t>(limits.step_tokens),
               .tree_positions = arena.allocate<int32_t>(limits.step_tokens),
               .sources = arena.allocate<int32_t>(tokens),
               .lasts = arena.allocate<int32_t>(rows)},
      .draws = {.rows = arena.allocate<BatchRow>(tokens),
                .sampled = arena.allocate<SampledRow>(tokens),
                .positions = arena.allocate<int32_t>(tokens)},
      .starts = arena.allocate<int32_t>(rows),
      .nodes = arena.allocate<DraftNode>(int64_t{rows} * largest_.nodes()),
      .frontier = arena.allocate<int32_t>(tokens),
      .trees = arena.allocate<DraftedToken>(tokens),
      .lineages = arena.allocate<TokenId>(tokens * largest_.longest_path()),
  };
  spare_state_ = {.lengths = arena.allocate<int32_t>(limits.slots),
                  .last_tokens = arena.allocate<TokenId>(limits.slots)};
  zero_ = arena.allocate<int32_t>(1);
  kept_ = {.targets = arena.allocate<BatchRow>(rows),
           .drafts = arena.allocate<BatchRow>(rows),
           .tips = arena.allocate<int32_t>(rows)};
  drawn_ = arena.allocate<TokenId>(rows);
  choices_ = arena.allocate<Candidate>(tokens * (1 + largest_.breadth));
  row_planes_ = arena.allocate<RowPlane>(kMostPageArrays * drafter_.target_claims);
  columns_ = arena.allocate<int32_t>(traits.tokens.empty() ? 0 : runner_.model().vocabulary());
  own_logits_ =
      arena.allocate(DType::kF32, limits.logit_rows, static_cast<int>(traits.tokens.size()));
  // One of two overlapping batches may be a padding row, after all the step's tokens.
  notes_ = arena.allocate(traits.float_notes ? DType::kF32 : resources_.activation_dtype,
                          limits.step_tokens + 1, traits.note_width);
  states_ = arena.allocate(DType::kF32, limits.step_tokens + 1, traits.state_width);
  slot_states_ = arena.allocate(DType::kF32, limits.slots, traits.state_width);
  for (Tensor& gathered : gathered_) {
    gathered = arena.allocate(DType::kF32, limits.logit_rows, traits.state_width);
  }
  return arena.used_bytes();
}

// Dry runs tell what the draft needs for the largest step, and the target for the largest round.
void SpeculationPasses::allocate_activations(MemoryPlan& memory) {
  const RunnerLimits& limits = runner_.limits();
  Arena activations;
  const Batch prompt{.shape = {.rows = limits.step_rows,
                               .tokens = limits.step_tokens,
                               .longest_row = limits.step_tokens}};
  Step drafting(resources_, prompt, activations);
  if (drafter_.model) {
    const int columns =
        drafter_.traits.tokens.empty() ? runner_.model().vocabulary() : own_logits_.columns;
    const Tensor logits = Tensor::dense(nullptr, DType::kF32, limits.logit_rows, columns);
    const Tensor hidden =
        drafter_.model->forward(drafting, states_.row_range(0, limits.step_tokens));
    activations.allocate(DType::kF32, drafter_.is_recurrent ? logits.rows : 0, hidden.columns);
    drafter_.model->head(drafting, hidden, logits);
  }
  activations_ = memory.allocate("draft activations", activations.peak_bytes());

  Arena unused;
  const Batch tree{.shape = uniform_shape(1, limits.logit_rows)};
  Step verifying(resources_, tree, unused, &ledger_);
  runner_.model().forward(verifying);
  if (drafter_.is_recurrent) {
    ledger_.arena.rewind(0);
    Step settling(resources_, tree, unused, &ledger_);
    drafter_.model->cache(settling, {});
  }
  if (ledger_.arena.peak_bytes() > 0) {
    lasting_ = memory.allocate("inputs of recurrences", ledger_.arena.peak_bytes());
  }
}

void SpeculationPasses::start() {
  std::vector<RowPlane> planes;
  for (int index = 0; index < drafter_.target_claims; ++index) {
    const Assembly::Claim& claim = resources_.assembly.claims[index];
    if (claim.heads > 0 && !claim.is_striped()) {
      list_arrays(resources_.assembly.layout, claim, resources_.planes[index], planes);
    }
  }
  upload(planes, row_planes_);
  row_plane_count_ = static_cast<int>(planes.size());
  upload(striped_paths_.list_planes(), striped_paths_.planes());

  const std::vector<TokenId>& tokens = drafter_.traits.tokens;
  std::vector<int32_t> columns(tokens.empty() ? 0 : runner_.model().vocabulary(), -1);
  for (int column = 0; column < std::ssize(tokens); ++column) {
    columns[tokens[column]] = column;
  }
  upload(columns, columns_);
}

template <class T>
void SpeculationPasses::upload(const std::vector<T>& values, T* target) const {
  if (values.empty()) {
    return;
  }
  const auto bytes = static_cast<int64_t>(values.size() * sizeof(T));
  const Buffer staging = backend_.allocate_staging(bytes);
  std::memcpy(staging.get(), values.data(), bytes);
  backend_.upload(staging.get(), target, bytes);
  const std::unique_ptr<Fence> fence = backend_.make_fence();
  fence->place();
  fence->wait();
}

Round SpeculationPasses::round_of(const StepMessages& step) const {
  Round round = round_;
  round.shape = step.sizes.round;
  round.step = runner_.batch_for(step.sizes.shape, step.upload);
  return round;
}

// The batch that the last task has laid out.
Batch SpeculationPasses::pass_over(const Round& round, const BatchShape& shape) const {
  Batch batch = round.step;
  batch.shape = shape;
  batch.shape.sampled_rows = 0;
  batch.state.lengths = spare_state_.lengths;
  batch.rows = round.pass.rows;
  batch.fed_tokens = round.pass.tokens;
  batch.binding_count = zero_;
  return batch;
}

Batch SpeculationPasses::tree_pass(const Round& round, int row_tokens) const {
  Batch batch = pass_over(round, uniform_shape(round.blocks(), row_tokens));
  if (round.shape.is_tree() && row_tokens > 1) {
    batch.skipped = round.pass.skipped;
    batch.tree_positions = round.pass.tree_positions;
  }
  return batch;
}

Batch SpeculationPasses::draws_of(const Round& round, int count) const {
  Batch batch = round.step;
  batch.shape = uniform_shape(count, 1);
  batch.shape.sampled_rows = count;
  batch.state.last_tokens = spare_state_.last_tokens;
  batch.rows = round.draws.rows;
  batch.sampled = round.draws.sampled;
  batch.row_lengths = round.draws.positions;
  return batch;
}

TokenPlane SpeculationPasses::token_plane() const {
  const int group = resources_.assembly.claims[drafter_.token_claim.value].group;
  return {resources_.planes[drafter_.token_claim.value], group, page_shift_,
          resources_.assembly.layout.groups[group].retention.tokens};
}

void SpeculationPasses::observe(Step& step, int layer, Tensor rows) const {
  drafter_.model->observe(step, layer, rows, step.own_rows(notes_).row_range(0, rows.rows),
                          step.own_rows(states_).row_range(0, rows.rows));
}

void SpeculationPasses::draft(const StepMessages& step) const {
  const Round round = round_of(step);
  Arena arena = activations_.arena();
  Step opening(resources_, round.step, arena);
  drafter_.op->run(PlantRoots{round});
  if (drafter_.model) {
    draft_with_model(round, opening);
  } else if (drafter_.drafts) {
    drafter_.op->run(LookUpNgram{round, token_plane(), longest_match_});
  }
  share_nodes(round);
  drafter_.op->run(PruneTrees{round});
}

void SpeculationPasses::share_nodes(const Round& round) const {
  const Mesh& mesh = resources_.assembly.mesh;
  if (const int last = mesh.stages - 1; last > 0) {
    const int row_words = round.shape.nodes() * int{sizeof(DraftNode) / sizeof(int32_t)};
    relay(resources_.assembly.comm->among(mesh.pipeline()), mesh.among_stages(), last, {0, last},
          Tensor::dense(round.nodes, DType::kI32, round.blocks(), row_words));
  }
}

// A head has passed over the root already, when it followed the step that sampled it.
void SpeculationPasses::draft_with_model(const Round& round, Step& opening) const {
  Tensor hidden = slot_states_;
  for (int level = 1; level <= round.shape.depth; ++level) {
    if (drafter_.is_recurrent) {
      replay_and_grow(round, level);
      continue;
    }
    const Batch batch = tree_pass(round, round.shape.parents(level));
    if (has_head() && (level == 1 || round.shape.is_tree())) {
      hidden = gather_states(hidden, batch.shape.tokens, level);
    }
    if (has_head() && level == 1) {
      grow(round, level, opening, hidden);
      continue;
    }
    Arena arena = activations_.arena();
    Step step(resources_, batch, arena);
    hidden = drafter_.model->forward(step, hidden);
    grow(round, level, step, hidden);
  }
}

void SpeculationPasses::replay_and_grow(const Round& round, int level) const {
  const ReplayLevels layout{round, level};
  drafter_.op->run(layout);
  const Batch batch = tree_pass(round, layout.row_tokens());
  Arena arena = activations_.arena();
  Step step(resources_, batch, arena);
  const Tensor hidden = drafter_.model->forward(step, {});
  const Tensor frontier =
      arena.allocate(DType::kF32, round.blocks() * round.shape.parents(level), hidden.columns);
  resources_.ops.gather(hidden, round.pass.sources, frontier);
  grow(round, level, step, frontier);
}

Tensor SpeculationPasses::gather_states(Tensor states, int tokens, int turn) const {
  const Tensor gathered = gathered_[turn % 2].row_range(0, tokens);
  resources_.ops.gather(states, round_.pass.sources, gathered);
  return gathered;
}

void SpeculationPasses::grow(const Round& round, int level, Step& step, Tensor hidden) const {
  const Tensor logits = runner_.logits(hidden.rows);
  if (drafter_.traits.tokens.empty()) {
    drafter_.model->head(step, hidden, logits);
  } else {
    drafter_.model->head(step, hidden, own_logits_.row_range(0, hidden.rows));
    drafter_.op->run(WidenLogits{{logits}, own_logits_, columns_});
  }
  if (round.shape.is_tree()) {
    drafter_.op->run(AddNoise{{logits}, round.draws});
    resources_.ops.score(logits, round.pass.tokens, round.shape.breadth, choices_);
  } else {
    resources_.ops.sample(draws_of(round, logits.rows), logits, drawn_);
  }
  drafter_.op->run(GrowLevel{round, level, drawn_, choices_});
}

void SpeculationPasses::verify(const StepMessages& step) {
  const Round round = round_of(step);
  const Batch batch = tree_pass(round, round.shape.width);
  ledger_ = {.arena = lasting_.arena()};
  Arena arena = runner_.activations();
  std::optional<Tensor> collected;
  if (!step.sizes.micro_batches.empty()) {
    collected =
        runner_.stage().verify(batch, step.sizes, step.upload, arena, *drafter_.op, ledger_);
  } else if (JointRunner* joint = runner_.joint();
             joint != nullptr && joint->can_cut_round(batch.shape)) {
    collected = joint->verify(batch, *drafter_.op, ledger_);
  }
  Step pass(resources_, batch, arena, &ledger_);
  const Tensor hidden = collected ? *collected : runner_.model().forward(pass);
  if (!runner_.has_head()) {
    return;
  }
  if (step.sizes.state_width > 0) {
    runner_.model().last_states(pass, hidden, step.download.states);
  }
  const Tensor logits = runner_.head(pass, hidden);
  if (!step.sizes.is_adjusted) {
    resources_.ops.sample(draws_of(round, logits.rows), logits, step.download.tokens);
  }
}

void SpeculationPasses::sample_adjusted(const StepMessages& step) const {
  const Round round = round_of(step);
  const int samples = step.sizes.samples();
  adjuster_.sample(draws_of(round, samples), runner_.logits(samples), step.download.tokens,
                   round.lineages, round.shape.longest_path());
}

void SpeculationPasses::settle(const StepMessages& step) const {
  const Round round = round_of(step);
  int32_t* paths = step.download.paths;
  drafter_.op->run(AcceptPaths{round, step.download.tokens, paths, kept_, adjuster_.tallies(),
                               adjuster_.tally_stride(),
                               snapshot_interval(resources_.assembly.layout)});
  if (round.shape.is_tree() && row_plane_count_ > 0) {
    drafter_.op->run(CompactPaths{round, paths, row_planes_, row_plane_count_, page_shift_});
  }
  striped_paths_.compact(round, paths);

  Batch verified = tree_pass(round, round.shape.width);
  verified.sampled_tokens = kept_.tips;
  commit(ledger_, verified, kept_.targets);
  if (drafter_.drafts) {
    settle_drafter(round);
  }
}

// The pass is padded, so recurrent layers take its tokens in afterwards, as the target's do.
void SpeculationPasses::settle_drafter(const Round& round) const {
  const Batch batch = pass_over(round, uniform_shape(round.blocks(), round.shape.longest_path()));
  if (!drafter_.is_recurrent) {
    feed_drafter(batch, has_head() ? gather_states(states_, batch.shape.tokens, 0) : Tensor(),
                 /*only_caches=*/false);
    return;
  }
  Ledger ledger{.arena = lasting_.arena()};
  Arena arena = activations_.arena();
  Step step(resources_, batch, arena, &ledger);
  drafter_.model->cache(step, {});
  commit(ledger, batch, kept_.drafts);
}

void SpeculationPasses::follow(const StepMessages& step, bool only_caches) const {
  const Round round = round_of(step);
  drafter_.op->run(RepeatStep{round.step, step.upload.next_tokens, round.lookahead, round.pass});
  feed_drafter(pass_over(round, step.sizes.shape), states_.row_range(0, step.sizes.shape.tokens),
               only_caches);
}

void SpeculationPasses::read(Batch batch) const {
  batch.state.lengths = spare_state_.lengths;
  batch.binding_count = zero_;
  feed_drafter(batch, {}, /*only_caches=*/true);
}

void SpeculationPasses::feed_drafter(const Batch& batch, Tensor states, bool only_caches) const {
  if (!drafter_.model) {
    drafter_.op->run(RecordTokens{batch.shape.rows, round_.pass, batch.state, token_plane()});
    return;
  }
  Arena arena = activations_.arena();
  Step step(resources_, batch, arena);
  if (only_caches || !has_head()) {
    drafter_.model->cache(step, states);
    return;
  }
  const Tensor hidden = drafter_.model->forward(step, states);
  drafter_.op->run(KeepStates{{slot_states_.row_range(0, batch.shape.rows)}, hidden, round_.pass});
}

}  // namespace sapwood
