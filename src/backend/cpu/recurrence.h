// The CPU's ops for hybrid models.
#pragma once

#include "backend/cpu/ops.h"

namespace sapwood::cpu {

std::unique_ptr<RecurrenceOp> make_recurrence(Workers& workers, const RecurrenceSpec& spec,
                                              const BackendOptions& options);
std::unique_ptr<OutputGateOp> make_output_gate(Workers& workers, const OutputGateSpec& spec);
std::unique_ptr<StreamWeightsOp> make_stream_weights(Workers& workers,
                                                     const StreamWeightsSpec& spec);
std::unique_ptr<StreamMixOp> make_stream_mix(Workers& workers, int width);

}  // namespace sapwood::cpu
