#include "layers/cache_scales.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/strings.h"

namespace sapwood {
namespace {

// Quantizers disagree on the shape, and a checkpoint tells a shape only by accepting it.
WeightSource find_scale_tensor(const Builder& builder, const std::string& name, int kv_heads) {
  for (const Shape& shape : {Shape{kv_heads}, Shape{kv_heads, 1, 1}}) {
    try {
      return builder.weight(name, shape, Sharding::replicated());
    } catch (const StartupError&) {
      continue;
    }
  }
  return builder.weight(name, {1}, Sharding::replicated());
}

// The names are those of compressed-tensors, ModelOpt, Quark, and vLLM old and new.
float find_scale(const Builder& builder, std::string_view part, int kv_heads) {
  for (const std::string& name : {format("{}_scale", part), format("{}_proj.{}_scale", part, part),
                                  format("{}_proj.output_scale", part),
                                  format("attn.{}_scale", part), std::string("kv_scale")}) {
    if (builder.has(name)) {
      // Scales that were never calibrated are stored as 0 or -1.
      const float scale = std::ranges::max(find_scale_tensor(builder, name, kv_heads).to_floats());
      return std::isnormal(scale) && scale > 0 ? scale : 1;
    }
  }
  return 1;
}

}  // namespace

CacheScales find_cache_scales(const Builder& builder, int kv_heads) {
  return {find_scale(builder, "k", kv_heads), find_scale(builder, "v", kv_heads)};
}

}  // namespace sapwood
