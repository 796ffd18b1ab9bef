// The kernels of hyper-connections, each described by its op. Widths are multiples of 4.
#pragma once

#include "backend/cuda/kernels/queue.h"
#include "ops/streams.h"

namespace sapwood::cuda {

void weigh_streams(const Queue& queue, const StreamWeightsSpec& spec, Tensor logits, Tensor reading,
                   Tensor writing);
void mix_streams(const Queue& queue, const StreamMixArguments& arguments, int width);

}  // namespace sapwood::cuda
