#include "layers/residual.h"

namespace sapwood {

Residual::Residual(Step& step, Tensor rows)
    : step_(step), rows_(rows), kept_bytes_(step.arena().used_bytes()) {}

void Residual::add(const Pending& output) {
  output.finish(step_, rows_, /*accumulate=*/true);
  step_.arena().rewind(kept_bytes_);
}

void Residual::add(const Pending& output, const OutputNorm& norm) {
  const Tensor finished = step_.floats(rows_.columns);
  output.finish(step_, finished, /*accumulate=*/false);
  norm.accumulate(step_, finished, rows_);
  step_.arena().rewind(kept_bytes_);
}

}  // namespace sapwood
