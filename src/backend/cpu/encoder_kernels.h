// The kernels of encoders that each instruction set provides. Each takes one row of floats.
#pragma once

#include "ops/encoder.h"

namespace sapwood::cpu {

struct EncoderKernels {
  void (*layer_normalize)(const LayerNorm& norm, const float* input, int count, float* output);
  void (*apply)(Nonlinearity kind, float* values, int count);
};

}  // namespace sapwood::cpu
