// The host's side of speculation. It decides which steps become rounds, replays their passes from
// graphs, and learns from their results.
//
// Only a step in which every row continues can be a round. A step with prompts is bound by
// arithmetic, so drafts would not be free there.
#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <tuple>

#include "exec/packing.h"
#include "exec/speculation/backlog.h"
#include "exec/speculation/depth_policy.h"
#include "exec/speculation/passes.h"

namespace sapwood {

class Speculator {
 public:
  Speculator(Backend& backend, Drafter drafter, const SpeculationOptions& options,
             const PackingLimits& limits, const Runner& runner, Adjuster& adjuster,
             StepResources& resources, MemoryPlan& memory);

  // Once the resources have their planes.
  void start() { passes_.start(); }
  void forget_graphs() { graphs_.clear(); }

  // Each step comes here as it is launched, to `finish` in place of the runner, and last to
  // `learn`.
  RoundShape choose(const StepPlan& plan, const Pace& pace);
  void finish(const PackedStep& packed, const Upload& upload, const Download& download);
  void learn(const StepResult& result);

  // Takes a round as far as Runner::run takes another step.
  void run(const PackedStep& packed, const Upload& upload, const Download& download);

  // Waits for the trees of the newest step's masked rows.
  std::vector<DraftedToken> masked_trees();

 private:
  using Clock = std::chrono::steady_clock;

  enum class Stage : uint8_t { kDraft, kVerify, kSettle, kFollow, kCache };

  struct Launch {
    Clock::time_point time;
    int rows = 0;  // with padding; 0: its time says nothing about the choice of a round
    RoundShape shape;
    std::vector<int> masked_rows{};
  };

  Launch plan_round(const StepPlan& plan, const Pace& pace);
  bool wake(const StepPlan& plan);
  void follow(const PackedStep& packed, const StepMessages& step);
  void play(Stage stage, const PackedStep& packed, const StepMessages& step);
  void enqueue(Stage stage, const StepMessages& step);

  Backend& backend_;
  const PackingLimits& limits_;
  const Runner& runner_;
  Adjuster& adjuster_;
  const StepResources& resources_;
  SpeculationPasses passes_;
  std::unique_ptr<Backlog> backlog_;  // null unless the draft can sleep
  DepthPolicy policy_;
  std::map<std::tuple<Stage, BatchShape, RoundShape, int, bool, bool>, std::function<void()>>
      graphs_;

  Buffer staged_trees_;
  std::unique_ptr<Fence> trees_fence_;

  std::deque<Launch> launches_;  // in flight
  Clock::time_point last_result_;
  // The policy last wanted no drafts. A head then only keeps its cache, and a whole model sleeps.
  bool is_resting_ = false;
};

}  // namespace sapwood
