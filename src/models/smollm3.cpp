// SmolLM3: Llama in which some layers have no positions at all. Those may have a sliding window.
#include <vector>

#include "base/error.h"
#include "models/llama.h"

namespace sapwood {

Blueprint families::smollm3(const Config& file) {
  const Config config = with_defaults(file, {{"num_key_value_heads", 4},
                                             {"max_position_embeddings", 32768},
                                             {"rope_theta", 2e6},
                                             {"tie_word_embeddings", true}});

  // Despite its name, the list has a 1 for each layer that does rotate.
  const std::vector<double> listed = config.numbers("no_rope_layers");
  if (!listed.empty() && listed.size() < config.size("num_hidden_layers")) {
    throw StartupError("config.json: no_rope_layers has fewer entries than there are layers");
  }
  const int interval = config.size("no_rope_layer_interval", 4);
  const auto rotates = [&](int layer) {
    return listed.empty() ? (layer + 1) % interval != 0 : listed[layer] != 0;
  };

  const bool has_window = config.flag("use_sliding_window", false) && config.has("sliding_window");
  const auto slides = [&](int layer) { return has_window && !rotates(layer); };
  DenseSettings settings = read_dense_settings(config, {.slides = slides});
  for (int layer = 0; layer < settings.decoder.layers; ++layer) {
    if (!rotates(layer)) {
      settings.attention[layer].rope.reset();
    }
  }
  return llama_blueprint(settings);
}

}  // namespace sapwood
