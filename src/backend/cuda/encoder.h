// The GPU's ops for encoders.
#pragma once

#include <memory>

#include "backend/cuda/context.h"

namespace sapwood::cuda {

std::unique_ptr<EncoderOps> bind_encoder_ops(Context& context, const EncoderSpec& spec);

}  // namespace sapwood::cuda
