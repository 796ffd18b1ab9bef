#include "exec/speculation/speculator.h"

#include <algorithm>
#include <utility>

namespace sapwood {
namespace {

// After this many plain steps a head rests: it only keeps its cache, and takes a step to wake.
constexpr int kStepsBeforeRest = 8;

// A policy goes by its own rank's clock, so all take the first rank's choice.
RoundShape agree(RoundShape shape, const Assembly& assembly) {
  if (assembly.comm != nullptr) {
    const Tensor message = Tensor::dense(&shape, DType::kI32, 1, sizeof shape / sizeof(int32_t));
    if (assembly.mesh.replica_rank() == 0) {
      std::vector<Tensor> sent(assembly.mesh.replica_ranks(), message);
      sent.front() = {};
      assembly.comm->on_host().exchange(sent, {});
    } else {
      assembly.comm->on_host().exchange({}, {&message, 1});
    }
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
      policy_(options.largest, options.adapts, runner.limits().logit_rows),
      staged_trees_(backend.allocate_staging(sizeof(DraftedToken) * runner.limits().logit_rows)),
      trees_fence_(backend.make_fence()) {}

RoundShape Speculator::choose(const StepPlan& plan) {
  Launch& launch = launches_.emplace_back(Launch{.time = Clock::now()});
  const auto continues = [](const StepRow& row) { return row.token_count == 0 && row.samples; };
  const int rows = static_cast<int>(plan.rows.size());
  if (rows == 0 || !std::ranges::all_of(plan.rows, continues)) {
    launch.only_caches = is_resting_;
    return {};
  }
  launch.rows = rows <= limits_.graph_rows ? graph_bucket(rows, limits_.graph_rows) : rows;
  const RoundShape wanted = agree(policy_.choose(launch.rows), resources_.assembly);
  launch.shape = is_resting_ ? RoundShape() : wanted;
  plain_streak_ = wanted.depth > 0 ? 0 : std::min(plain_streak_ + 1, kStepsBeforeRest);
  is_resting_ = resources_.assembly.layout.lookahead > 0 && plain_streak_ == kStepsBeforeRest;
  launch.only_caches = is_resting_;
  for (int row = 0; row < rows && launch.shape.depth > 0; ++row) {
    SAPWOOD_CHECK(plan.rows[row].start + launch.shape.positions() <= limits_.step.context_tokens);
    if (plan.rows[row].masked) {
      launch.masked_rows.push_back(row);
    }
  }
  return launch.shape;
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
    if (packed.has_rows() && runner_.has_head()) {
      play(launches_.back().only_caches ? Stage::kCache : Stage::kFollow, packed, step);
    }
    return;
  }
  if (step.sizes.is_adjusted && runner_.has_head()) {
    passes_.sample_adjusted(step);
  }
  runner_.conclude(step.sizes, upload, download);
  play(Stage::kSettle, packed, step);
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
