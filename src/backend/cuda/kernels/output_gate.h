// The kernel of OutputGateOp. Widths are multiples of 4.
#pragma once

#include "backend/cuda/kernels/queue.h"
#include "ops/output_gate.h"

namespace sapwood::cuda {

void gate_output(const Queue& queue, const OutputGateSpec& spec, Tensor values, Tensor gates);

}  // namespace sapwood::cuda
