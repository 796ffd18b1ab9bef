// Mixtral: Mistral with experts in every layer.
#include "models/llama.h"

namespace sapwood {

Blueprint families::mixtral(const Config& file) {
  const Config config = with_defaults(file, {{"num_key_value_heads", 8},
                                             {"max_position_embeddings", 131072},
                                             {"rms_norm_eps", 1e-5},
                                             {"rope_theta", 1e6},
                                             {"num_experts_per_tok", 2}});
  const auto slides = [&](int) { return config.has("sliding_window"); };
  DenseSettings settings = read_dense_settings(config, {.slides = slides});

  MoeSettings moe = read_softmax_moe(config, "intermediate_size");
  moe.names = {.gate = "w1", .up = "w3", .down = "w2"};
  settings.use_experts(moe, [](int) { return true; });
  return llama_blueprint(settings);
}

}  // namespace sapwood
