#include "layers/step.h"

namespace sapwood {

Step::Step(const StepResources& resources, const Batch& batch, Arena& arena)
    : resources_(resources), batch_(batch), arena_(arena) {
  if (!is_dry_run()) {
    resources.ops.begin(batch);
  }
  for (const Assembly::Rotary& rotary : resources.assembly.rotaries) {
    angles_.push_back(floats(rotary.spec.columns()));
    run(*rotary.op, batch, angles_.back());
  }
}

Tensor Step::activations(int columns) {
  return arena_.allocate(resources_.activation_dtype, batch_.shape.tokens, columns);
}

Tensor Step::floats(int columns) {
  return arena_.allocate(DType::kF32, batch_.shape.tokens, columns);
}

PlaneView Step::plane(ClaimId claim) const {
  resources_.arrivals.await(claim.value);
  return is_dry_run() ? PlaneView{} : resources_.planes[claim.value];
}

void Step::soft_cap(Tensor logits, float cap) const {
  if (!is_dry_run()) {
    resources_.ops.soft_cap(logits, cap);
  }
}

}  // namespace sapwood
