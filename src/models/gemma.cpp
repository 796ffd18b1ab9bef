// Gemma 2 and 3 have a norm on both sides of each sublayer, and a sliding window in most layers.
// Gemma 2 bounds attention scores with a soft cap; Gemma 3 normalizes queries and keys instead.
#include <cmath>
#include <utility>

#include "base/error.h"
#include "models/dense.h"

namespace sapwood {
namespace {

class GemmaBlock final : public Block {
 public:
  GemmaBlock(const Builder& builder, const DenseSettings& settings, int layer)
      : input_layernorm_(load_norm(builder.at("input_layernorm"), settings.decoder.norm)),
        self_attn_(builder.at("self_attn"), settings.attention[layer]),
        post_attention_layernorm_(builder.at("post_attention_layernorm"), settings.decoder.norm),
        pre_feedforward_layernorm_(
            load_norm(builder.at("pre_feedforward_layernorm"), settings.decoder.norm)),
        mlp_(builder.at("mlp"), settings.mlp),
        post_feedforward_layernorm_(builder.at("post_feedforward_layernorm"),
                                    settings.decoder.norm) {}

  void forward(Step& step, Residual& stream) const override {
    stream.add(self_attn_(step, stream.normed(input_layernorm_)), post_attention_layernorm_);
    stream.add(mlp_(step, stream.normed(pre_feedforward_layernorm_)), post_feedforward_layernorm_);
  }

 private:
  Norm input_layernorm_;
  Attention self_attn_;
  OutputNorm post_attention_layernorm_;
  Norm pre_feedforward_layernorm_;
  Mlp mlp_;
  OutputNorm post_feedforward_layernorm_;
};

// 0 if the key is null or absent.
float read_positive(const Config& config, std::string_view key) {
  const auto value = static_cast<float>(config.number(key, 0));
  if (config.has(key) && value <= 0) {
    throw StartupError("config.json: {} is {}, but must be positive", key, value);
  }
  return value;
}

// The last of every `period` layers sees the whole context.
DenseSettings read_gemma_settings(const Config& file, int period) {
  const Config config = with_defaults(file, {{"num_key_value_heads", 4},
                                             {"head_dim", 256},
                                             {"hidden_activation", "gelu_pytorch_tanh"},
                                             {"sliding_window", 4096},
                                             {"tie_word_embeddings", true}});
  const auto slides = [&](int layer) { return (layer + 1) % period != 0; };
  DenseSettings settings =
      read_dense_settings(config, {.slides = slides, .activation_key = "hidden_activation"});

  settings.decoder.norm.scale_offset = 1;
  settings.decoder.embedding_scale = static_cast<float>(std::sqrt(settings.decoder.width));
  settings.decoder.logit_cap = read_positive(config, "final_logit_softcapping");
  for (AttentionSettings& attention : settings.attention) {
    attention.scale = static_cast<float>(1 / std::sqrt(config.size("query_pre_attn_scalar", 256)));
    attention.soft_cap = read_positive(config, "attn_logit_softcapping");
  }
  return settings;
}

// Sliding layers have a theta of their own, which old configs call `rope_local_base_freq`.
Config with_local_rope(const Config& config) {
  const Config stated = config.section("rope_parameters");
  if (stated.has("factor")) {
    throw StartupError("config.json: Gemma 3 needs rope_parameters for each layer type");
  }
  const Json::Member theta = {"rope_theta", config.number("rope_local_base_freq", 1e4)};
  Json parameters = stated.json();
  parameters.set(kSlidingAttention,
                 with_defaults(stated.section(kSlidingAttention), {theta}).json());
  Json values = config.json();
  values.set("rope_parameters", std::move(parameters));
  return {std::move(values), "config.json"};
}

}  // namespace

Blueprint families::gemma2(const Config& file) {
  const Config config = with_defaults(file, {{"max_position_embeddings", 8192},
                                             {"attn_logit_softcapping", 50},
                                             {"final_logit_softcapping", 30}});
  return dense_blueprint<GemmaBlock>(read_gemma_settings(config, /*period=*/2));
}

Blueprint families::gemma3(const Config& file) {
  const Config config = with_defaults(with_local_rope(file),
                                      {{"max_position_embeddings", 131072}, {"rope_theta", 1e6}});
  if (config.has("attn_logit_softcapping")) {
    throw StartupError("config.json: attn_logit_softcapping is not supported in Gemma 3");
  }
  DenseSettings settings = read_gemma_settings(config, config.size("sliding_window_pattern", 6));
  for (AttentionSettings& attention : settings.attention) {
    attention.head_norm = settings.decoder.norm.over(attention.head_size);
  }
  return dense_blueprint<GemmaBlock>(settings);
}

}  // namespace sapwood
