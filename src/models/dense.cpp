#include "models/dense.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>
#include <utility>

#include "base/error.h"

namespace sapwood {
namespace {

void refuse_flag(const Config& config, std::string_view key, bool refused) {
  if (config.flag(key, !refused) == refused) {
    throw StartupError("config.json: {} is {}, which is not supported", key, refused);
  }
}

Gate read_gate(const Config& config, std::string_view key) {
  const std::string name = config.text(key, "silu");
  if (name == "silu" || name == "swish") {
    return Gate::kSilu;
  }
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") {
    return Gate::kGeluTanh;
  }
  throw StartupError("config.json: {} \"{}\" is not supported; silu and gelu_pytorch_tanh are", key,
                     name);
}

// All but the window and the rotation, which vary by layer.
AttentionSettings read_attention(const Config& config, int width) {
  const int query_heads = bounded_size(config, "num_attention_heads", kMaxCount);
  const int kv_heads = config.size("num_key_value_heads", query_heads);
  if (query_heads % kv_heads != 0) {
    throw StartupError(
        "config.json: num_attention_heads ({}) is not a multiple of num_key_value_heads ({})",
        query_heads, kv_heads);
  }
  const int head_size =
      config.has("head_dim") ? bounded_size(config, "head_dim", kMaxCount) : width / query_heads;
  const bool bias = config.flag("attention_bias", false);
  return {
      .width = width,
      .query_heads = query_heads,
      .kv_heads = kv_heads,
      .head_size = head_size,
      .scale = static_cast<float>(1 / std::sqrt(head_size)),
      .qkv_bias = bias,
      .output_bias = bias,
  };
}

std::vector<std::string> read_layer_types(const Config& config, int layers,
                                          const DenseConventions& conventions) {
  std::vector<std::string> types = config.texts("layer_types");
  if (types.empty()) {
    for (int layer = 0; layer < layers; ++layer) {
      types.emplace_back(conventions.slides(layer) ? kSlidingAttention : kFullAttention);
    }
  }
  // A longer list lets an override of num_hidden_layers cut a model short.
  if (types.size() < layers) {
    throw StartupError("config.json: layer_types has {} entries for {} layers", types.size(),
                       layers);
  }
  types.resize(layers);
  for (const std::string& type : types) {
    if (type != kFullAttention && type != kSlidingAttention) {
      throw StartupError("config.json: layer_types has \"{}\", but this family has only {} and {}",
                         type, kFullAttention, kSlidingAttention);
    }
  }
  return types;
}

}  // namespace

void DenseSettings::use_experts(const MoeSettings& settings,
                                const std::function<bool(int layer)>& is_sparse) {
  moe = settings;
  for (int layer = 0; layer < decoder.layers; ++layer) {
    if (is_sparse(layer)) {
      moe_layers.push_back(layer);
    }
  }
}

FeedForwardSettings DenseSettings::feed_forward(int layer) const {
  if (moe && std::ranges::count(moe_layers, layer) > 0) {
    return *moe;
  }
  return mlp;
}

int bounded_size(const Config& config, std::string_view key, int limit) {
  const int size = config.size(key);
  if (size > limit) {
    throw StartupError("config.json: {} is {}, but at most {} is supported", key, size, limit);
  }
  return size;
}

DecoderSettings read_decoder(const Config& config) {
  const auto epsilon = static_cast<float>(config.number("rms_norm_eps", 1e-6));
  if (epsilon < 0) {
    throw StartupError("config.json: rms_norm_eps is negative");
  }
  const int width = bounded_size(config, "hidden_size", kMaxWidth);
  return {
      .vocabulary = bounded_size(config, "vocab_size", kMaxWidth),
      .width = width,
      .layers = bounded_size(config, "num_hidden_layers", kMaxCount),
      .norm = {.width = width, .epsilon = epsilon},
      .tied_head = config.flag("tie_word_embeddings", false),
  };
}

Config with_defaults(const Config& file, std::initializer_list<Json::Member> defaults) {
  Json values = file.json();
  for (const auto& [key, value] : defaults) {
    if (values.find(key) == nullptr) {
      values.set(key, value);
    }
  }
  return {std::move(values), "config.json"};
}

DenseSettings read_dense_settings(const Config& config, const DenseConventions& conventions) {
  refuse_flag(config, "mlp_bias", true);
  refuse_flag(config, "rope_interleaved", true);
  refuse_flag(config, "use_bidirectional_attention", true);
  refuse_flag(config, "is_causal", false);

  const DecoderSettings decoder = read_decoder(config);
  DenseSettings settings{
      .decoder = decoder,
      .mlp = {.width = decoder.width,
              .inner_width = bounded_size(config, "intermediate_size", kMaxWidth),
              .gate = read_gate(config, conventions.activation_key)},
      .context_tokens = std::numeric_limits<int>::max(),
      .extended_context_tokens = std::numeric_limits<int>::max(),
  };
  const AttentionSettings shared = read_attention(config, decoder.width);
  for (const std::string& type : read_layer_types(config, decoder.layers, conventions)) {
    AttentionSettings& attention = settings.attention.emplace_back(shared);
    attention.window = type == kSlidingAttention ? config.size("sliding_window") : 0;
    attention.rope = read_rope(config, type, attention.head_size);
    if (attention.rope->rotary_size() < attention.head_size && !conventions.allows_partial_rotary) {
      throw StartupError("config.json: partial_rotary_factor is not supported in this family");
    }
    settings.context_tokens = std::min(settings.context_tokens, attention.rope->context_tokens);
    settings.extended_context_tokens =
        std::min(settings.extended_context_tokens, attention.rope->extended_context_tokens);
  }
  return settings;
}

}  // namespace sapwood
