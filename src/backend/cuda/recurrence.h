// Binds the recurrence of hybrid models to its kernels.
#pragma once

#include "backend/cuda/context.h"

namespace sapwood::cuda {

std::unique_ptr<RecurrenceOp> bind_recurrence(Context& context, const RecurrenceSpec& spec);

}  // namespace sapwood::cuda
