// Qwen2 and Qwen3 with experts. Qwen2 also has a shared expert, behind a gate.
#include "models/llama.h"

namespace sapwood {
namespace {

bool has_window(const Config& config) {
  return config.flag("use_sliding_window", false) && config.has("sliding_window");
}

Blueprint with_experts(const Config& config, DenseSettings settings, bool has_shared_expert) {
  settings.use_experts(read_qwen_moe(config, has_shared_expert),
                       [&](int layer) { return is_sparse_qwen_layer(config, layer); });
  return llama_blueprint(settings);
}

}  // namespace

Blueprint families::qwen2_moe(const Config& file) {
  const Config config = with_defaults(file, {{"num_key_value_heads", 16},
                                             {"max_position_embeddings", 32768},
                                             {"sliding_window", 4096},
                                             {"num_experts_per_tok", 4}});
  const auto slides = [&](int layer) {
    return has_window(config) && layer % 2 == 0 && layer < config.integer("max_window_layers", 28);
  };
  DenseSettings settings = read_dense_settings(config, {.slides = slides});
  for (AttentionSettings& attention : settings.attention) {
    attention.qkv_bias = config.flag("qkv_bias", true);
    attention.output_bias = false;
  }
  return with_experts(config, settings, /*has_shared_expert=*/true);
}

Blueprint families::qwen3_moe(const Config& file) {
  const Config config = with_defaults(file, {{"num_key_value_heads", 4},
                                             {"max_position_embeddings", 32768},
                                             {"sliding_window", 4096},
                                             {"num_experts_per_tok", 8}});
  const auto slides = [&](int) { return has_window(config); };
  DenseSettings settings = read_dense_settings(config, {.slides = slides});
  for (AttentionSettings& attention : settings.attention) {
    attention.head_norm = settings.decoder.norm.over(attention.head_size);
  }
  return with_experts(config, settings, /*has_shared_expert=*/false);
}

}  // namespace sapwood
