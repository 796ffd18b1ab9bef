#include "layers/step.h"

#include <utility>

#include "layers/joint_pass.h"
#include "layers/step_images.h"
#include "layers/turns.h"

namespace sapwood {

Step::Step(const StepResources& resources, const Batch& batch, Arena& arena, Ledger* ledger,
           int first_token)
    : resources_(resources),
      batch_(batch),
      arena_(arena),
      ledger_(ledger),
      first_token_(first_token) {
  if (!is_dry_run()) {
    resources.ops.begin(batch);
  }
  if (has_adapters()) {
    resources.low_rank->begin(batch, resources.adapters);
  }
  Batch rotated = batch;
  if (batch.tree_positions != nullptr) {
    rotated.positions = const_cast<int32_t*>(batch.tree_positions);  // it is only read
  }
  for (const Assembly::Rotary& rotary : resources.assembly.rotaries) {
    const RotaryId id(angles_.size());
    angles_.push_back(floats(rotary.spec.columns()));
    if (is_dry_run() || resources.images == nullptr ||
        !resources.images->rotate(id, rotated, first_token, angles_.back())) {
      run(*rotary.op, rotated, angles_.back());
    }
  }
}

Tensor Step::activations(int columns) {
  return activations(batch_.shape.tokens, columns);
}

Tensor Step::activations(int rows, int columns) {
  return arena_.allocate(resources_.activation_dtype, rows, columns);
}

Tensor Step::floats(int columns) {
  return arena_.allocate(DType::kF32, batch_.shape.tokens, columns);
}

Tensor Step::own_rows(Tensor whole) const {
  return whole.rows > 0 ? whole.row_range(first_token_, whole.rows - first_token_) : whole;
}

PlaneView Step::plane(ClaimId claim) const {
  resources_.arrivals.await(claim.value);
  return is_dry_run() ? PlaneView{} : resources_.planes[claim.value];
}

// A site with a gate has work to do even in a step with no adapters.
void Step::adapt(const LowRankOperands& operands) const {
  if (!is_dry_run() && (has_adapters() || operands.site.gate != Gate::kNone)) {
    resources_.low_rank->run({operands, batch_, resources_.adapters});
  }
}

void Step::resume() const {
  resources_.ops.resume(batch_);
  if (has_adapters()) {
    resources_.low_rank->begin(batch_, resources_.adapters);
  }
}

Comm* Step::comm(Team team) const {
  if (joint_ != nullptr && joint_->turns != nullptr) {
    joint_->turns->await_comm();
  }
  Comm* replica = is_dry_run() ? resources_.counter : resources_.assembly.comm;
  return replica != nullptr ? &replica->among(team) : nullptr;
}

void Step::all_reduce(Team team, Tensor partial, Tensor output, bool accumulate) const {
  if (Comm* link = comm(team)) {
    link->all_reduce(partial, output, accumulate);
  }
}

void Step::all_gather(Team team, Tensor whole, int unit) const {
  if (Comm* link = team.size > 1 ? comm(team) : nullptr) {
    link->all_gather(whole, unit);
  }
}

void Step::exchange(Team team, std::span<const Tensor> sent,
                    std::span<const Tensor> received) const {
  if (Comm* link = comm(team)) {
    link->exchange(sent, received);
  }
}

void Step::all_reduce(Tensor partial, Tensor output, bool accumulate) const {
  all_reduce(mesh().neighbours(mesh().attention_ranks()), partial, output, accumulate);
}

void Step::all_gather(Tensor whole, int unit) const {
  all_gather(mesh().neighbours(mesh().attention_ranks()), whole, unit);
}

void Step::soft_cap(Tensor logits, float cap) const {
  if (!is_dry_run()) {
    resources_.ops.soft_cap(logits, cap);
  }
}

void Step::copy(Tensor input, Tensor output) const {
  if (!is_dry_run()) {
    resources_.ops.gather(input, nullptr, output);
  }
}

void Step::show(int layer, Tensor rows) {
  if (resources_.observer != nullptr) {
    resources_.observer->observe(*this, layer, rows);
  }
}

void Step::insert_images(int layers_done, Tensor stream) const {
  if (resources_.images != nullptr) {
    resources_.images->insert(layers_done, first_token_, stream);
  }
}

Tensor Step::lasting(const std::function<Tensor()>& compute) {
  Arena& lasting = ledger_ != nullptr ? ledger_->arena : arena_;
  std::swap(arena_, lasting);
  const Tensor result = compute();
  std::swap(arena_, lasting);
  return result;
}

void Step::defer(const Ledger::Commit& commit) {
  if (ledger_ != nullptr) {
    ledger_->commits.push_back(commit);
  }
}

}  // namespace sapwood
