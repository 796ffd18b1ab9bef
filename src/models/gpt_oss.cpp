// gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped
// SwiGLU. Its softmax over the chosen logits equals a softmax over all of them, renormalized.
#include "base/error.h"
#include "models/llama.h"

namespace sapwood {
namespace {

Config with_default_rope(const Config& file) {
  if (file.has("rope_parameters") || file.has("rope_scaling")) {
    return file;
  }
  Json values = file.json();
  values.set("rope_parameters", Json::Object{{"rope_type", "yarn"},
                                             {"factor", 32},
                                             {"truncate", false},
                                             {"original_max_position_embeddings", 4096}});
  return {std::move(values), "config.json"};
}

MoeSettings read_experts(const Config& config) {
  MoeSettings moe = read_softmax_moe(config, "intermediate_size");
  moe.activation = {.limit = static_cast<float>(config.number("swiglu_limit", 7)),
                    .slope = static_cast<float>(config.number("swiglu_alpha", 1.702)),
                    .up_offset = 1};
  if (moe.activation.limit <= 0) {
    throw StartupError("config.json: swiglu_limit must be positive");
  }
  moe.biased_and_transposed = true;
  moe.names.router = "router";
  return moe;
}

}  // namespace

Blueprint families::gpt_oss(const Config& file) {
  const Config config = with_defaults(with_default_rope(file), {{"num_key_value_heads", 8},
                                                                {"head_dim", 64},
                                                                {"max_position_embeddings", 131072},
                                                                {"rms_norm_eps", 1e-5},
                                                                {"rope_theta", 150000},
                                                                {"sliding_window", 128},
                                                                {"attention_bias", true},
                                                                {"num_experts_per_tok", 4}});
  DenseSettings settings =
      read_dense_settings(config, {.slides = [](int layer) { return layer % 2 == 0; }});
  for (AttentionSettings& attention : settings.attention) {
    attention.sinks = true;
  }
  settings.use_experts(read_experts(config), [](int) { return true; });
  return llama_blueprint(settings);
}

}  // namespace sapwood
