// Mistral and Ministral: Llama with a sliding window, in every layer or in those listed.
#include "models/llama.h"

namespace sapwood {

Blueprint families::mistral(const Config& file) {
  const Config config = with_defaults(
      file,
      {{"num_key_value_heads", 8}, {"max_position_embeddings", 131072}, {"sliding_window", 4096}});
  const auto slides = [&](int) { return config.has("sliding_window"); };
  return llama_blueprint(read_dense_settings(config, {.slides = slides}));
}

}  // namespace sapwood
