#include "layers/residual.h"

namespace sapwood {

Tensor Normed::apply(Step& step, const NormOp& op) const {
  if (!norm) {
    return rows;
  }
  const Tensor normed = step.activations(rows.columns);
  step.run(op, norm, rows, normed, /*accumulate=*/false);
  return normed;
}

void Pending::sum(Step& step, Tensor output, bool accumulate) const {
  if (!step.is_divided()) {
    finish(step, output, accumulate);
    return;
  }
  const Tensor partial = step.floats(output.columns);
  finish(step, partial, /*accumulate=*/false);
  step.all_reduce(partial, output, accumulate);
}

Residual::Residual(Step& step, Tensor rows)
    : step_(step), rows_(rows), kept_bytes_(step.arena().used_bytes()) {}

void Residual::add(const Pending& output) {
  output.sum(step_, rows_, /*accumulate=*/true);
  step_.arena().rewind(kept_bytes_);
}

void Residual::add(const Pending& output, const OutputNorm& norm) {
  const Tensor finished = step_.floats(rows_.columns);
  output.sum(step_, finished, /*accumulate=*/false);
  norm.accumulate(step_, finished, rows_);
  step_.arena().rewind(kept_bytes_);
}

}  // namespace sapwood
