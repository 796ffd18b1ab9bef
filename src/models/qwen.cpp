// Qwen2 is Llama with biases on queries, keys and values. Qwen3 drops them, and normalizes each
// head of queries and keys instead. Both can give their upper layers a sliding window.
#include "models/llama.h"

namespace sapwood {
namespace {

DenseSettings read_qwen_settings(const Config& file) {
  const Config config = with_defaults(
      file,
      {{"num_key_value_heads", 32}, {"max_position_embeddings", 32768}, {"sliding_window", 4096}});
  const bool has_window = config.flag("use_sliding_window", false) && config.has("sliding_window");
  const auto slides = [&](int layer) {
    return has_window && layer >= config.integer("max_window_layers", 28);
  };
  DenseSettings settings = read_dense_settings(config, {.slides = slides});
  settings.decoder.names.trunks = {"model", "model.language_model"};
  return settings;
}

}  // namespace

Blueprint families::qwen2(const Config& file) {
  DenseSettings settings = read_qwen_settings(file);
  for (AttentionSettings& attention : settings.attention) {
    attention.qkv_bias = true;
    attention.output_bias = false;
  }
  return llama_blueprint(settings);
}

Blueprint families::qwen3(const Config& file) {
  DenseSettings settings = read_qwen_settings(with_defaults(file, {{"head_dim", 128}}));
  for (AttentionSettings& attention : settings.attention) {
    attention.head_norm = settings.decoder.norm.over(attention.head_size);
  }
  return llama_blueprint(settings);
}

}  // namespace sapwood
