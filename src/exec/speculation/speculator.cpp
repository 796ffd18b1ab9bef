#include "exec/speculation/speculator.h"

#include <algorithm>
#include <utility>

namespace sapwood {
namespace {

// A policy goes by its own rank's clock and requests, so all take the choice of the first rank of
// the busiest attention group.
RoundShape agree(RoundShape shape, const Assembly& assembly, int busiest_group) {
  if (assembly.comm != nullptr) {
    const int leader = busiest_group * assembly.mesh.attention_ranks();
    const Tensor message = Tensor::dense(&shape, DType::kI32, 1, sizeof shape / sizeof(int32_t));
    const bool leads = assembly.mesh.replica_rank() == leader;
    std::vector<Tensor> messages(assembly.mesh.replica_ranks(), leads ? message : Tensor());
    messages[leader] = leads ? Tensor() : message;
    leads ? assembly.comm->on_host().exchange(messages, {})
          : assembly.comm->on_host().exchange({}, messages);
  }
  return shape;
}

}  // namespace

Speculator::Speculator(Backend& backend, Drafter drafter, const SpeculationOptions& options,
                       const PackingLimits& limits, const Runner& runner, Adjuster& adjuster,
                       StepResources& resources, MemoryPlan& memory)
    : backend_(backend),
      limits_(limits),
      runner_(runner),
      adjuster_(adjuster),
      resources_(resources),
      passes_(backend, std::move(drafter), options, runner, adjuster, resources, memory),
      backlog_(Backlog::make(backend, passes_, runner, resources, memory)),
      policy_(options.largest, options.adapts,
              {runner.limits().logit_rows, runner.limits().step_tokens}),
      staged_trees_(backend.allocate_staging(sizeof(DraftedToken) * runner.limits().logit_rows)),
      trees_fence_(backend.make_fence()) {}

RoundShape Speculator::choose(const StepPlan& plan, const Pace& pace) {
  const bool may_draft = pace.rows > 0 && pace.continues;
  Launch& launch = launches_.emplace_back(may_draft ? plan_round(plan, pace) : Launch{});
  launch.time = Clock::now();
  for (int row = 0; row < std::ssize(plan.rows) && launch.shape.depth > 0; ++row) {
    SAPWOOD_CHECK(plan.rows[row].start + launch.shape.positions() <= limits_.step.context_tokens);
    if (plan.rows[row].masked) {
      launch.masked_rows.push_back(row);
    }
  }
  if (backlog_) {
    backlog_->track(plan, is_resting_);
  }
  return launch.shape;
}

Speculator::Launch Speculator::plan_round(const StepPlan& plan, const Pace& pace) {
  const int rows = pace.padded_rows();
  const double waking_seconds = backlog_ ? backlog_->waking_seconds(plan) : 0;
  const RoundShape wanted =
      agree(policy_.choose(rows, waking_seconds), resources_.assembly, pace.busiest_group);
  const bool is_ready = wanted.depth == 0 || wake(plan);
  is_resting_ = wanted.depth == 0;
  return is_ready ? Launch{.rows = rows, .shape = wanted} : Launch{};
}

// Returns whether this very step can be a round. A head must first follow one in full.
bool Speculator::wake(const StepPlan& plan) {
  if (!backlog_) {
    return !is_resting_ || resources_.assembly.layout.lookahead == 0;
  }
  if (!backlog_->catch_up(plan)) {
    return false;
  }
  policy_.charge(backlog_->take_seconds());
  return true;
}

// The trees leave before the target's pass, so that masks are computed while it runs.
void Speculator::run(const PackedStep& packed, const Upload& upload, const Download& download) {
  const StepMessages step{packed.sizes(), upload, download};
  play(Stage::kDraft, packed, step);
  if (!launches_.back().masked_rows.empty()) {
    backend_.download(passes_.trees(), staged_trees_.get(),
                      sizeof(DraftedToken) * step.sizes.samples());
    trees_fence_->place();
  }
  play(Stage::kVerify, packed, step);
}

std::vector<DraftedToken> Speculator::masked_trees() {
  const Launch& launch = launches_.back();
  std::vector<DraftedToken> trees;
  if (!launch.masked_rows.empty()) {
    trees_fence_->wait();
  }
  for (const int row : launch.masked_rows) {
    const auto* tree =
        reinterpret_cast<const DraftedToken*>(staged_trees_.get()) + row * launch.shape.width;
    trees.insert(trees.end(), tree, tree + launch.shape.width);
  }
  return trees;
}

void Speculator::finish(const PackedStep& packed, const Upload& upload, const Download& download) {
  const StepMessages step{packed.sizes(), upload, download};
  if (step.sizes.round.depth == 0) {
    runner_.finish(step.sizes, upload, download, adjuster_);
    const bool has_run = packed.has_rows() || resources_.assembly.mesh.attention_groups > 1;
    if (has_run && runner_.has_head()) {
      follow(packed, step);
    }
    return;
  }
  if (step.sizes.is_adjusted && runner_.has_head()) {
    passes_.sample_adjusted(step);
  }
  runner_.conclude(step.sizes, upload, download);
  play(Stage::kSettle, packed, step);
}

void Speculator::follow(const PackedStep& packed, const StepMessages& step) {
  if (!backlog_ || !is_resting_) {
    play(is_resting_ && passes_.has_head() ? Stage::kCache : Stage::kFollow, packed, step);
  }
  if (backlog_) {
    backlog_->note(runner_.batch_for(step.sizes.shape, step.upload), is_resting_);
  }
}

// The stages of a round share the rest of their key. So a settling is captured right after its own
// verification, whose ledger it needs.
void Speculator::play(Stage stage, const PackedStep& packed, const StepMessages& step) {
  resources_.arrivals.await_all();
  if (!packed.fits_graph()) {
    enqueue(stage, step);
    return;
  }
  const StepSizes& sizes = step.sizes;
  std::function<void()>& graph = graphs_[{stage, sizes.shape, sizes.round, sizes.state_width,
                                          sizes.is_adjusted, bool(resources_.adapters)}];
  if (!graph) {
    graph = backend_.capture([this, stage, step] { enqueue(stage, step); });
  }
  graph();
}

void Speculator::enqueue(Stage stage, const StepMessages& step) {
  switch (stage) {
    case Stage::kDraft:
      return passes_.draft(step);
    case Stage::kVerify:
      return passes_.verify(step);
    case Stage::kSettle:
      return passes_.settle(step);
    case Stage::kFollow:
    case Stage::kCache:
      return passes_.follow(step, stage == Stage::kCache);
  }
}

// A step has the device to itself from its launch, or from the end of the step before it.
void Speculator::learn(const StepResult& result) {
  const Launch& launch = launches_.front();
  const Clock::time_point now = Clock::now();
  const std::chrono::duration<double> elapsed = now - std::max(launch.time, last_result_);
  last_result_ = now;
  if (launch.rows > 0) {
    std::vector<int> advances(result.rows.size());
    std::ranges::transform(result.rows, advances.begin(), &RowResult::token_count);
    policy_.record(launch.rows, launch.shape, advances, elapsed.count());
  }
  launches_.pop_front();
}

}  // namespace sapwood
