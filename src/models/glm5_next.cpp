// The text side of GLM-5.3-Flash: three layers of Kimi's delta attention to each one of sparse
// latent attention, neither of which rotates, with clamped experts and a residual of several
// streams.
#include "base/error.h"
#include "layers/feed_forward.h"
#include "layers/hyper_connection.h"
#include "models/drafts/drafts.h"
#include "models/hybrid.h"
#include "models/latent.h"

namespace sapwood {
namespace {

struct GlmHybridSettings {
  NormSettings norm;
  HyperConnectionSettings connection;
  RecurrentSettings recurrent;
  std::vector<std::optional<LatentAttentionSettings>> attention;  // none where a layer recurs
  std::vector<FeedForwardSettings> mlp;
};

Mixer<LatentAttention> load_mixer(const Builder& builder, const GlmHybridSettings& settings,
                                  int layer) {
  if (const std::optional<LatentAttentionSettings>& attention = settings.attention[layer]) {
    return Mixer<LatentAttention>(LatentAttention(builder, *attention));
  }
  return Mixer<LatentAttention>(Recurrent(builder, settings.recurrent));
}

class GlmHybridBlock final : public Block {
 public:
  GlmHybridBlock(const Builder& builder, const GlmHybridSettings& settings, int layer)
      : hc_attn_(builder, "hc_attn", settings.connection),
        input_layernorm_(load_norm(builder.at("input_layernorm"), settings.norm)),
        self_attn_(load_mixer(builder.at("self_attn"), settings, layer)),
        hc_ffn_(builder, "hc_ffn", settings.connection),
        post_attention_layernorm_(load_norm(builder.at("post_attention_layernorm"), settings.norm)),
        mlp_(builder.at("mlp"), settings.mlp[layer]) {}

  void forward(Step& step, Residual& stream) const override {
    stream.add(hc_attn_(step, stream, input_layernorm_, self_attn_));
    stream.add(hc_ffn_(step, stream, post_attention_layernorm_, mlp_));
  }

 private:
  HyperConnection hc_attn_;
  Norm input_layernorm_;
  Mixer<LatentAttention> self_attn_;
  HyperConnection hc_ffn_;
  Norm post_attention_layernorm_;
  FeedForward mlp_;
};

// `linear_attn_config` overrides the keys at the top.
RecurrentSettings read_delta_attention(const Config& config, const NormSettings& norm) {
  const Config nested = config.section("linear_attn_config");
  const auto size = [&](const char* inner, const char* outer, int fallback) {
    return Json::Member{outer, nested.size(inner, config.size(outer, fallback))};
  };
  RecurrentSettings settings = read_recurrent(
      with_values(config, {size("num_heads", "linear_num_heads", 64),
                           size("head_dim", "linear_head_dim", 128),
                           size("short_conv_kernel_size", "linear_conv_kernel_dim", 4)}),
      RecurrenceRule::kChannelDelta,
      {.key_heads = "linear_num_heads",
       .value_heads = "linear_num_heads",
       .key_size = "linear_head_dim",
       .value_size = "linear_head_dim",
       .taps = "linear_conv_kernel_dim"},
      norm);

  // Only a bound that is null turns the floor off, and a nested `safe_gate` turns it on again.
  constexpr double kUsualFloor = -5;
  const bool is_nested = nested.json().find("gate_lower_bound") != nullptr;
  const Config source =
      is_nested ? nested : with_defaults(config, {{"linear_lower_bound", kUsualFloor}});
  const std::string_view key = is_nested ? "gate_lower_bound" : "linear_lower_bound";
  if (source.has(key) || (config.has("linear_attn_config") && nested.flag("safe_gate", true))) {
    settings.spec.decay_floor = static_cast<float>(source.number(key, kUsualFloor));
    if (settings.spec.decay_floor >= 0) {
      throw StartupError("config.json: {} must be negative", key);
    }
  }
  return settings;
}

std::vector<std::optional<LatentAttentionSettings>> read_attention(const Config& config,
                                                                   const DecoderSettings& decoder) {
  const std::vector<std::string> types = read_layer_list(
      config, "layer_types", decoder.layers,
      {kLinearAttention, kFullAttention, "indexed_attention", "deepseek_sparse_attention"});
  LatentAttentionSettings shared = read_latent_attention(config);
  if (shared.rope) {
    throw StartupError("config.json: qk_rope_head_dim must be 0 in this family");
  }
  shared.epsilon = decoder.norm.epsilon;
  const std::vector<IndexerSettings> indexers = read_indexers(config, shared, decoder.layers);
  std::vector<std::optional<LatentAttentionSettings>> layers(decoder.layers);
  bool has_attended = false;
  for (int layer = 0; layer < decoder.layers; ++layer) {
    if (types.empty() ? layer % 4 == 3 : types[layer] != kLinearAttention) {
      if (indexers[layer].shared && !has_attended) {
        throw StartupError("config.json: layer {} shares an indexer, but follows no attention",
                           layer);
      }
      layers[layer].emplace(shared).indexer = indexers[layer];
      has_attended = true;
    }
  }
  return layers;
}

std::vector<FeedForwardSettings> read_mlp(const Config& config, const DecoderSettings& decoder) {
  const std::vector<std::string> types =
      read_layer_list(config, "mlp_layer_types", decoder.layers, {"dense", "sparse"});
  MoeSettings experts = read_deepseek_v3_moe(config);
  experts.activation.limit = static_cast<float>(config.number("swiglu_limit", 10));
  const MlpSettings dense{.width = decoder.width,
                          .inner_width = bounded_size(config, "intermediate_size", kMaxWidth),
                          .activation = experts.activation};
  std::vector<FeedForwardSettings> layers(decoder.layers, dense);
  for (int layer = 0; layer < decoder.layers; ++layer) {
    if (types.empty() ? layer >= 3 : types[layer] == "sparse") {
      layers[layer] = experts;
    }
  }
  return layers;
}

}  // namespace

Blueprint families::glm5_next(const Config& file) {
  const Config config = with_defaults(file, {{"rms_norm_eps", 1e-5},
                                             {"max_position_embeddings", 1048576},
                                             {"routed_scaling_factor", 2.5},
                                             {"qk_rope_head_dim", 0},
                                             {"index_kpool", 16},
                                             {"hc_mult", 4},
                                             {"hc_sinkhorn_iters", 20}});
  DecoderSettings decoder = read_decoder(config);
  decoder.names.trunks = {"model.language_model", "model"};
  decoder.streams = bounded_size(config, "hc_mult", StreamWeightsSpec::kMaxStreams);
  const GlmHybridSettings settings{
      .norm = decoder.norm,
      .connection = {.width = decoder.width,
                     .spec = {.streams = decoder.streams,
                              .rounds = bounded_size(config, "hc_sinkhorn_iters", kMaxCount),
                              .epsilon = static_cast<float>(config.number("hc_eps", 1e-6))},
                     .norm_epsilon = decoder.norm.epsilon},
      .recurrent = read_delta_attention(config, decoder.norm),
      .attention = read_attention(config, decoder),
      .mlp = read_mlp(config, decoder),
  };
  Blueprint blueprint =
      hybrid_blueprint<GlmHybridBlock>(settings, decoder, config.size("max_position_embeddings"));
  // Its block has a plain residual, and attends as any other that does.
  for (const std::optional<LatentAttentionSettings>& attention : settings.attention) {
    if (attention) {
      blueprint.predictor =
          drafts::predictor({.attention = *attention, .mlp = settings.mlp.back()});
    }
  }
  return blueprint;
}

}  // namespace sapwood
