// GLM-4.5 to 4.7: Llama's attention, rotating half of each head, with DeepSeek-V3's experts.
#include "models/drafts/drafts.h"
#include "models/llama.h"

namespace sapwood {

Blueprint families::glm4_moe(const Config& file) {
  const Config config = with_defaults(file, {{"num_key_value_heads", 8},
                                             {"max_position_embeddings", 131072},
                                             {"rms_norm_eps", 1e-5},
                                             {"partial_rotary_factor", 0.5},
                                             {"num_experts_per_tok", 8}});
  DenseSettings settings = read_dense_settings(config, {.allows_partial_rotary = true});
  for (AttentionSettings& attention : settings.attention) {
    attention.output_bias = false;
    if (config.flag("use_qk_norm", false)) {
      attention.head_norm = settings.decoder.norm.over(attention.head_size);
    }
  }
  const int dense_layers = config.integer("first_k_dense_replace", 1);
  settings.use_experts(read_deepseek_v3_moe(config),
                       [&](int layer) { return layer >= dense_layers; });
  Blueprint blueprint = llama_blueprint(settings);
  blueprint.predictor =
      drafts::predictor({.attention = settings.attention.back(), .mlp = *settings.moe});
  return blueprint;
}

}  // namespace sapwood
