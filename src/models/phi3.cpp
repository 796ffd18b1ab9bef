// Phi-3 and Phi-4: Llama with its projections stored already stacked, and with LongRoPE, which may
// rotate only part of each head.
#include <string>
#include <utility>

#include "models/llama.h"

namespace sapwood {
namespace {

// Early checkpoints call LongRoPE "su" or "yarn".
Config with_longrope_renamed(const Config& config) {
  Json values = config.json();
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    const Config scaling = config.section(key);
    const std::string type = scaling.text("rope_type", scaling.text("type", ""));
    if (type == "su" || type == "yarn") {
      Json renamed = scaling.json();
      renamed.set("rope_type", "longrope");
      values.set(key, std::move(renamed));
    }
  }
  return {std::move(values), "config.json"};
}

}  // namespace

Blueprint families::phi3(const Config& file) {
  const Config config =
      with_defaults(with_longrope_renamed(file), {{"max_position_embeddings", 4096},
                                                  {"original_max_position_embeddings", 4096},
                                                  {"rms_norm_eps", 1e-5}});
  const auto slides = [&](int) { return config.has("sliding_window"); };
  DenseSettings settings =
      read_dense_settings(config, {.slides = slides, .allows_partial_rotary = true});
  for (AttentionSettings& attention : settings.attention) {
    attention.qkv_modules = {"qkv_proj"};
  }
  settings.mlp.gate_up_modules = {"gate_up_proj"};
  return llama_blueprint(settings);
}

}  // namespace sapwood
