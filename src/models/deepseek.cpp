// DeepSeek-V2, V3 and V3.2, and the families built like them: Kimi K2, GLM-4.7-Flash and GLM-5.
// A block is latent attention, then experts or, in the first layers, a dense network.
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "models/dense.h"
#include "models/drafts/drafts.h"
#include "models/latent.h"

namespace sapwood {
namespace {

struct DeepseekSettings {
  DenseSettings dense;  // all but its attention
  LatentAttentionSettings attention;
  std::vector<IndexerSettings> indexers;  // for each layer, if attention is sparse

  LatentAttentionSettings attention_of(int layer) const {
    LatentAttentionSettings own = attention;
    if (!indexers.empty()) {
      own.indexer = indexers[layer];
    }
    return own;
  }
};

class DeepseekBlock final : public Block {
 public:
  DeepseekBlock(const Builder& builder, const DeepseekSettings& settings, int layer)
      : input_layernorm_(load_norm(builder.at("input_layernorm"), settings.dense.decoder.norm)),
        self_attn_(builder.at("self_attn"), settings.attention_of(layer)),
        post_attention_layernorm_(
            load_norm(builder.at("post_attention_layernorm"), settings.dense.decoder.norm)),
        mlp_(builder.at("mlp"), settings.dense.feed_forward(layer)) {}

  void forward(Step& step, Residual& stream) const override {
    stream.add(self_attn_(step, stream.normed(input_layernorm_)));
    stream.add(mlp_(step, stream.normed(post_attention_layernorm_)));
  }

 private:
  Norm input_layernorm_;
  LatentAttention self_attn_;
  Norm post_attention_layernorm_;
  FeedForward mlp_;
};

std::vector<bool> read_routed_layers(const Config& config, int layers) {
  if (config.integer("moe_layer_freq", 1) != 1) {
    throw StartupError("config.json: a moe_layer_freq other than 1 is not supported");
  }
  const std::vector<std::string> types = config.texts("mlp_layer_types");
  if (!types.empty() && std::ssize(types) < layers) {
    throw StartupError("config.json: mlp_layer_types has {} entries for {} layers", types.size(),
                       layers);
  }
  std::vector<bool> routed(layers);
  for (int layer = 0; layer < layers; ++layer) {
    routed[layer] = types.empty() ? layer >= config.integer("first_k_dense_replace", 0)
                                  : types[layer] == "sparse";
  }
  return routed;
}

// What a file may leave out in all these families.
Config with_shared_defaults(const Config& file) {
  return with_defaults(file, {{"kv_lora_rank", 512},
                              {"q_lora_rank", 1536},
                              {"qk_nope_head_dim", 128},
                              {"qk_rope_head_dim", 64},
                              {"v_head_dim", 128},
                              {"first_k_dense_replace", 3},
                              {"routed_scaling_factor", 2.5},
                              {"index_topk", 2048},
                              {"index_head_dim", 128}});
}

Config with_glm_defaults(const Config& file) {
  return with_shared_defaults(with_defaults(
      file, {{"qk_nope_head_dim", 192}, {"v_head_dim", 256}, {"rms_norm_eps", 1e-5}}));
}

DeepseekSettings read_settings(const Config& config, const MoeSettings& moe) {
  // Not one initializer: if that throws, g++ 12 destroys the members it skipped twice.
  DeepseekSettings settings;
  settings.attention = read_latent_attention(config);
  // What `head_dim` and `layer_types` say of plain attention does not apply here.
  Json plain = config.json();
  plain.set("head_dim", config.size("qk_rope_head_dim"));
  plain.set("layer_types", Json());
  settings.dense = read_dense_settings({std::move(plain), "config.json"});
  const std::vector<bool> routed = read_routed_layers(config, settings.dense.decoder.layers);
  settings.dense.use_experts(moe, [&](int layer) -> bool { return routed[layer]; });
  return settings;
}

Blueprint blueprint_of(const DeepseekSettings& settings) {
  const auto build = [settings](const Builder& root) {
    const auto make_block = [&](const Builder& builder, int layer) {
      return std::make_unique<DeepseekBlock>(builder, settings, layer);
    };
    return std::make_unique<Decoder>(root, settings.dense.decoder, make_block);
  };
  return {settings.dense.decoder.vocabulary, settings.dense.context_tokens, build,
          drafts::predictor({.attention = settings.attention_of(0), .mlp = *settings.dense.moe})};
}

Blueprint like_v3(const Config& config) {
  DeepseekSettings settings = read_settings(config, read_deepseek_v3_moe(config));
  settings.attention.interleaved = config.flag("rope_interleave", true);
  return blueprint_of(settings);
}

Blueprint like_v32(const Config& config, bool interleaved_indexer) {
  DeepseekSettings settings = read_settings(config, read_deepseek_v3_moe(config));
  settings.indexers = read_indexers(config, settings.attention, settings.dense.decoder.layers);
  if (settings.indexers.front().shared) {
    throw StartupError("config.json: indexer_types starts with a shared indexer");
  }
  for (IndexerSettings& indexer : settings.indexers) {
    indexer.interleaved = interleaved_indexer;
  }
  return blueprint_of(settings);
}

}  // namespace

Blueprint families::deepseek_v2(const Config& file) {
  const Config config = with_shared_defaults(with_defaults(
      file, {{"first_k_dense_replace", 0}, {"n_shared_experts", 2}, {"routed_scaling_factor", 1}}));
  return blueprint_of(read_settings(config, read_deepseek_v2_moe(config)));
}

Blueprint families::deepseek_v3(const Config& file) {
  return like_v3(with_shared_defaults(with_defaults(file, {{"n_group", 8}, {"topk_group", 4}})));
}

Blueprint families::deepseek_v32(const Config& file) {
  const Config config =
      with_defaults(file, {{"n_group", 8}, {"topk_group", 4}, {"index_n_heads", 64}});
  return like_v32(with_shared_defaults(config), /*interleaved_indexer=*/false);
}

Blueprint families::glm4_moe_lite(const Config& file) {
  return like_v3(with_glm_defaults(with_defaults(
      file, {{"q_lora_rank", 768}, {"first_k_dense_replace", 1}, {"routed_scaling_factor", 1.8}})));
}

Blueprint families::glm_moe_dsa(const Config& file) {
  const Config config = with_defaults(file, {{"q_lora_rank", 2048}, {"index_n_heads", 32}});
  return like_v32(with_glm_defaults(config), /*interleaved_indexer=*/true);
}

}  // namespace sapwood
