// Rotary position frequencies, from any of the ways in which configs state them.
#pragma once

#include <string_view>

#include "checkpoint/config.h"
#include "ops/attention.h"

namespace sapwood {

// The kinds of layer that `layer_types` lists and that `rope_parameters` may tell apart.
inline constexpr std::string_view kFullAttention = "full_attention";
inline constexpr std::string_view kSlidingAttention = "sliding_attention";

struct Rope {
  RotarySpec spec;
  int context_tokens = 0;  // what the model was trained for, or what the scaling extends that to
  // What YaRN's `mscale_all_dim` has latent attention multiply whole query-key products by.
  double all_dimension_scale = 1;
  // With these frequencies at every position, LongRoPE goes on to a longer context.
  std::vector<float> long_frequencies;
  int extended_context_tokens = 0;

  // For a server whose sequences have at most this many tokens.
  RotarySpec spec_for(int served_tokens) const;
  int rotary_size() const { return 2 * static_cast<int>(spec.frequencies.size()); }
};

// Throws a StartupError for a scaling that is unknown or makes no sense.
Rope read_rope(const Config& config, std::string_view layer_type, int head_size);

}  // namespace sapwood
