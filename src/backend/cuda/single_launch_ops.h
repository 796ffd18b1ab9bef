// The ops that are one launch, with no weights to load, no scratch and no kernel to choose.
#pragma once

#include <memory>

#include "backend/cuda/context.h"
#include "ops/speculation/tasks.h"
#include "ops/vision.h"

namespace sapwood::cuda {

std::unique_ptr<ActivationOp> bind_activation(Context& context, const Activation& activation);
std::unique_ptr<RouteOp> bind_route(Context& context, const RouteSpec& spec);
std::unique_ptr<OutputGateOp> bind_output_gate(Context& context, const OutputGateSpec& spec);
std::unique_ptr<StreamWeightsOp> bind_stream_weights(Context& context,
                                                     const StreamWeightsSpec& spec);
std::unique_ptr<StreamMixOp> bind_stream_mix(Context& context, int width);
std::unique_ptr<VisionOp> bind_vision(Context& context);
std::unique_ptr<SpeculationOp> bind_speculation(Context& context);

}  // namespace sapwood::cuda
