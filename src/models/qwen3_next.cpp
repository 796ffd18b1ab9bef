// Qwen3-Next and the text side of Qwen3.5: three gated delta layers to each layer of gated
// attention, with norms whose weights are kept around zero. Text has one position for all three
// axes of Qwen3.5's M-RoPE, which makes that plain RoPE.
#include "models/drafts/drafts.h"
#include "models/hybrid.h"

namespace sapwood {
namespace {

struct QwenHybridSettings {
  DenseSettings dense;
  RecurrentSettings recurrent;
  std::vector<bool> recurs;  // for each layer
};

Mixer<Attention> load_mixer(const Builder& builder, const QwenHybridSettings& settings, int layer) {
  if (settings.recurs[layer]) {
    return Mixer<Attention>(Recurrent(builder.at("linear_attn"), settings.recurrent));
  }
  return Mixer<Attention>(Attention(builder.at("self_attn"), settings.dense.attention[layer]));
}

class QwenHybridBlock final : public Block {
 public:
  QwenHybridBlock(const Builder& builder, const QwenHybridSettings& settings, int layer)
      : input_layernorm_(load_norm(builder.at("input_layernorm"), settings.dense.decoder.norm)),
        mixer_(load_mixer(builder, settings, layer)),
        post_attention_layernorm_(
            load_norm(builder.at("post_attention_layernorm"), settings.dense.decoder.norm)),
        mlp_(builder.at("mlp"), settings.dense.feed_forward(layer)) {}

  void forward(Step& step, Residual& stream) const override {
    stream.add(mixer_(step, stream.normed(input_layernorm_)));
    stream.add(mlp_(step, stream.normed(post_attention_layernorm_)));
  }

 private:
  Norm input_layernorm_;
  Mixer<Attention> mixer_;
  Norm post_attention_layernorm_;
  FeedForward mlp_;
};

// With a dense network in every layer.
QwenHybridSettings read_settings(const Config& file) {
  const Config config = with_defaults(file, {{"head_dim", 256},
                                             {"num_key_value_heads", 2},
                                             {"intermediate_size", 5632},
                                             {"partial_rotary_factor", 0.25},
                                             {"max_position_embeddings", 32768},
                                             {"linear_num_key_heads", 16},
                                             {"linear_num_value_heads", 32},
                                             {"linear_key_head_dim", 128},
                                             {"linear_value_head_dim", 128},
                                             {"linear_conv_kernel_dim", 4}});
  QwenHybridSettings settings{read_dense_settings(with_values(config, {{"layer_types", Json()}}),
                                                  {.allows_partial_rotary = true})};
  DecoderSettings& decoder = settings.dense.decoder;
  decoder.norm.scale_offset = 1;
  decoder.names.trunks = {"model", "model.language_model"};
  settings.recurrent = read_recurrent(config, RecurrenceRule::kGatedDelta,
                                      {.key_heads = "linear_num_key_heads",
                                       .value_heads = "linear_num_value_heads",
                                       .key_size = "linear_key_head_dim",
                                       .value_size = "linear_value_head_dim",
                                       .taps = "linear_conv_kernel_dim"},
                                      decoder.norm);
  const std::vector<std::string> types =
      read_layer_list(config, "layer_types", decoder.layers, {kLinearAttention, kFullAttention});
  for (int layer = 0; layer < decoder.layers; ++layer) {
    AttentionSettings& attention = settings.dense.attention[layer];
    attention.head_norm = decoder.norm.over(attention.head_size);
    attention.output_gate = true;
    settings.recurs.push_back(types.empty()
                                  ? (layer + 1) % config.size("full_attention_interval", 4) != 0
                                  : types[layer] == kLinearAttention);
  }
  return settings;
}

Blueprint blueprint(const QwenHybridSettings& settings) {
  const DenseSettings& dense = settings.dense;
  Blueprint made = hybrid_blueprint<QwenHybridBlock>(settings, dense.decoder, dense.context_tokens);
  made.predictor = drafts::predictor(
      {drafts::PredictorSettings::Layout::kQwen, dense.attention[0], dense.feed_forward(0)});
  return made;
}

}  // namespace

Blueprint families::qwen3_next(const Config& file) {
  const Config config = with_defaults(file, {{"norm_topk_prob", true}});
  QwenHybridSettings settings = read_settings(config);
  settings.recurrent.grouped_by_key_head = true;
  if (config.integer("num_experts", 1) > 0) {
    settings.dense.use_experts(read_qwen_moe(config, /*has_shared_expert=*/true),
                               [&](int layer) { return is_sparse_qwen_layer(config, layer); });
  }
  return blueprint(settings);
}

Blueprint families::qwen3_5(const Config& file) {
  return blueprint(read_settings(with_defaults(file, {{"num_key_value_heads", 4}})));
}

Blueprint families::qwen3_5_moe(const Config& file) {
  QwenHybridSettings settings = read_settings(file);
  MoeSettings experts = read_qwen_moe(file, /*has_shared_expert=*/true);
  experts.route.renormalize = true;
  settings.dense.use_experts(experts, [](int) { return true; });
  return blueprint(settings);
}

}  // namespace sapwood
