#include "exec/runner.h"

#include <algorithm>
#include <span>

#include "base/trace.h"
#include "exec/counting_comm.h"
#include "exec/joint_runner.h"

namespace sapwood {

Runner::Runner(Backend& backend, const Model& model, const StepResources& resources,
               const RunnerLimits& limits, MemoryPlan& memory)
    : backend_(backend), model_(model), resources_(resources), limits_(limits) {
  Arena measure;
  lay_out_state(measure);
  state_ = memory.allocate("page tables", measure.used_bytes());
  Arena arena = state_.arena();
  resident_ = lay_out_state(arena);

  allocate_activations(memory);
}

Batch Runner::lay_out_state(Arena& arena) const {
  const int64_t tables = resources_.assembly.layout.groups.size() * limits_.slots;
  return {
      .state = {.lengths = arena.allocate<int32_t>(limits_.slots),
                .last_tokens = arena.allocate<TokenId>(limits_.slots),
                .page_tables = arena.allocate<int32_t>(tables * limits_.table_pages),
                .slots = limits_.slots,
                .table_pages = limits_.table_pages},
      .tokens = arena.allocate<TokenId>(limits_.step_tokens),
      .positions = arena.allocate<int32_t>(limits_.step_tokens),
      .token_slots = arena.allocate<int32_t>(limits_.step_tokens),
      .row_lengths = arena.allocate<int32_t>(limits_.step_rows),
      .sampled_tokens = arena.allocate<int32_t>(limits_.step_rows),
  };
}

// A dry run of the largest step tells what the model needs.
void Runner::allocate_activations(MemoryPlan& memory) {
  Batch largest = resident_;
  largest.shape = {
      .rows = limits_.step_rows,
      .tokens = limits_.step_tokens,
      .longest_row = limits_.step_tokens,
      .sampled_rows = limits_.step_rows,
  };
  Arena activations;
  Step dry_run(resources_, largest, activations);
  const int width = model_.forward(dry_run).columns;

  const int logit_rows = has_head() ? limits_.logit_rows : 0;
  const auto lay_out_head = [&](Arena arena) {
    gathered_ = arena.allocate(DType::kF32, logit_rows, width);
    logits_ = arena.allocate(DType::kF32, logit_rows, model_.vocabulary());
    return arena.used_bytes();
  };
  const int64_t head_bytes = lay_out_head(Arena());
  if (has_head()) {
    head(dry_run, gathered_);
  }

  activations_ = memory.allocate("activations", activations.peak_bytes());
  head_memory_ = memory.allocate("logits", head_bytes);
  lay_out_head(head_memory_.arena());
  if (resources_.assembly.mesh.stages > 1) {
    stage_.emplace(backend_, model_, resources_, largest, width, memory);
  }
}

std::vector<StepTraffic> Runner::count_traffic() const {
  if (resources_.assembly.mesh.replica_ranks() == 1) {
    return {};
  }
  return {count_traffic(1, 1), count_traffic(limits_.step_rows, limits_.step_rows),
          count_traffic(1, limits_.step_tokens)};
}

StepTraffic Runner::count_traffic(int rows, int tokens) const {
  const Mesh& mesh = resources_.assembly.mesh;
  CountingComm::Count count;
  CountingComm counter({.size = mesh.replica_ranks()}, mesh.replica_rank(), count);
  const StepResources resources{.assembly = resources_.assembly,
                                .ops = resources_.ops,
                                .activation_dtype = resources_.activation_dtype,
                                .counter = &counter};
  Batch batch = resident_;
  batch.shape = {
      .rows = rows, .tokens = tokens, .longest_row = tokens / rows, .sampled_rows = rows};
  Arena activations;
  Step dry_run(resources, batch, activations);
  model_.forward(dry_run);
  if (has_head()) {
    head(dry_run, gathered_.row_range(0, rows));
  }
  return {rows, tokens, count.sent_bytes, count.meetings};
}

bool Runner::has_head() const {
  return resources_.assembly.mesh.is_last_stage();
}

Batch Runner::batch_for(const BatchShape& shape, const Upload& upload) const {
  Batch batch = resident_;
  batch.shape = shape;
  batch.rows = upload.rows;
  batch.sampled = upload.sampled;
  batch.fed_tokens = upload.fed_tokens;
  batch.binding_count = upload.binding_count;
  batch.bindings = upload.bindings;
  return batch;
}

void Runner::run(const StepSizes& sizes, const Upload& upload, const Download& download) const {
  const trace::Span forward("forward");
  const Batch batch = batch_for(sizes.shape, upload);
  Arena arena = activations_.arena();
  std::optional<Tensor> collected;
  if (!sizes.micro_batches.empty()) {
    collected =
        stage_->forward(batch, sizes, upload, arena,
                        joint_ != nullptr ? joint_->micro_passes() : std::span<const JointPass>());
  } else if (joint_ != nullptr && joint_->is_cut()) {
    collected = joint_->forward(batch);
  }
  Step step(resources_, batch, arena);
  const Tensor hidden = collected ? *collected : model_.forward(step);
  resources_.arrivals.await_all();
  if (!has_head()) {
    return;
  }
  score_prompts(step, hidden, sizes, upload, download);
  if (batch.shape.sampled_rows == 0) {
    return;
  }
  const bool samples_all = batch.shape.sampled_rows == batch.shape.tokens;
  const Tensor sampled =
      samples_all ? hidden : gather(hidden, batch.sampled_tokens, batch.shape.sampled_rows);
  if (sizes.state_width > 0) {
    model_.last_states(step, sampled, download.states);
  }
  const Tensor logits = head(step, sampled, samples_all ? nullptr : batch.sampled_tokens);
  if (!sizes.is_adjusted) {
    const trace::Span span("sample");
    resources_.ops.sample(batch, logits, download.tokens);
  }
}

void Runner::replay(const StepSizes& sizes, const Upload& upload, const Download& download) {
  resources_.arrivals.await_all();
  std::function<void()>& graph =
      graphs_[{sizes.shape, sizes.state_width, sizes.is_adjusted, bool(resources_.adapters)}];
  if (!graph) {
    graph = backend_.capture([this, sizes, upload, download] { run(sizes, upload, download); });
  }
  graph();
}

void Runner::finish(const StepSizes& sizes, const Upload& upload, const Download& download,
                    Adjuster& adjuster) const {
  if (has_head() && sizes.is_adjusted) {
    const trace::Span span("sample");
    adjuster.sample(batch_for(sizes.shape, upload), logits_, download.tokens);
  }
  conclude(sizes, upload, download);
}

void Runner::conclude(const StepSizes& sizes, const Upload& upload,
                      const Download& download) const {
  if (has_head() && sizes.scored_samples > 0) {
    const Tensor logits = logits_.row_range(sizes.first_scored_sample, sizes.scored_samples);
    resources_.ops.score(logits, download.tokens + sizes.first_scored_sample, sizes.top_count,
                         download.sample_scores);
    score_watched(logits, download.sample_scores, 0, sizes, upload, download);
  }
  if (stage_) {
    stage_->share_result(sizes, download);
  }
}

void Runner::bind_pages(const StepSizes& sizes, const Upload& upload) const {
  resources_.ops.begin(batch_for(sizes.shape, upload));
}

// The logits of a whole prompt would not fit, so they take turns in the same buffer.
void Runner::score_prompts(Step& step, Tensor hidden, const StepSizes& sizes, const Upload& upload,
                           const Download& download) const {
  for (int first = 0; first < sizes.scored_tokens; first += limits_.logit_rows) {
    const int count = std::min(limits_.logit_rows, sizes.scored_tokens - first);
    const int32_t* tokens = upload.scored_rows + first;
    const Tensor logits = head(step, gather(hidden, tokens, count), tokens);
    Candidate* scores = download.prompt_scores + sizes.candidates(first);
    resources_.ops.score(logits, upload.scored_targets + first, sizes.top_count, scores);
    score_watched(logits, scores, sizes.scored_samples + first, sizes, upload, download);
  }
}

Tensor Runner::gather(Tensor hidden, const int32_t* rows, int count) const {
  const Tensor gathered = gathered_.row_range(0, count);
  resources_.ops.gather(hidden, rows, gathered);
  return gathered;
}

Tensor Runner::head(Step& step, Tensor hidden, const int32_t* tokens) const {
  Tensor logits = logits_;
  logits.rows = hidden.rows;
  const int64_t kept_bytes = step.arena().used_bytes();
  step.set_head_tokens(tokens);
  model_.head(step, hidden, logits);
  step.arena().rewind(kept_bytes);
  return logits;
}

void Runner::score_watched(Tensor logits, const Candidate* scores, int first_score,
                           const StepSizes& sizes, const Upload& upload,
                           const Download& download) const {
  if (sizes.watched_count > 0) {
    const int64_t offset = sizes.watched(first_score);
    resources_.ops.score_watched(logits, scores, sizes.top_count, upload.watched + offset,
                                 sizes.watched_count, download.watched + offset);
  }
}

}  // namespace sapwood
