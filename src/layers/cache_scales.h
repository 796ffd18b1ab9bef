// The scales that a quantizer calibrated for an 8-bit cache of keys and values.
#pragma once

#include "layers/builder.h"

namespace sapwood {

struct CacheScales {
  float keys = 1;
  float values = 1;
};

// From an attention module of the checkpoint. Where each head has its own, the largest serves all.
CacheScales find_cache_scales(const Builder& builder, int kv_heads);

}  // namespace sapwood
