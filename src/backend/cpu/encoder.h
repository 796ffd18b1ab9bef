// The CPU's ops for encoders.
#pragma once

#include <memory>

#include "backend/cpu/ops.h"

namespace sapwood::cpu {

std::unique_ptr<EncoderOps> make_encoder_ops(Workers& workers, const EncoderSpec& spec,
                                             DType dtype);

}  // namespace sapwood::cpu
