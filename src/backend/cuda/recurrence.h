// Binds the ops of hybrid models to their kernels.
#pragma once

#include "backend/cuda/context.h"

namespace sapwood::cuda {

std::unique_ptr<RecurrenceOp> bind_recurrence(Context& context, const RecurrenceSpec& spec);
std::unique_ptr<OutputGateOp> bind_output_gate(Context& context, const OutputGateSpec& spec);
std::unique_ptr<StreamWeightsOp> bind_stream_weights(Context& context,
                                                     const StreamWeightsSpec& spec);
std::unique_ptr<StreamMixOp> bind_stream_mix(Context& context, int width);

}  // namespace sapwood::cuda
