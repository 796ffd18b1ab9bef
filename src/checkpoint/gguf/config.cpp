// Turns a GGUF file's metadata into the config.json that it was converted from.
#include "checkpoint/config.h"

#include <algorithm>

#include "checkpoint/gguf/conversion.h"
#include "checkpoint/gguf/gguf.h"
#include "checkpoint/gguf/tensors.h"

namespace sapwood::gguf {
namespace {

using Renaming = std::pair<std::string_view, std::string_view>;

constexpr Renaming kKeys[] = {
    {"context_length", "max_position_embeddings"},
    {"embedding_length", "hidden_size"},
    {"feed_forward_length", "intermediate_size"},
    {"attention.head_count", "num_attention_heads"},
    {"attention.head_count", "num_key_value_heads"},
    {"attention.head_count_kv", "num_key_value_heads"},
    {"attention.layer_norm_rms_epsilon", "rms_norm_eps"},
    {"attention.kv_lora_rank", "kv_lora_rank"},
    {"attention.sliding_window_pattern", "sliding_window_pattern"},
    {"attn_logit_softcapping", "attn_logit_softcapping"},
    {"final_logit_softcapping", "final_logit_softcapping"},
    {"rope.freq_base", "rope_theta"},
    {"rope.freq_base_swa", "rope_local_base_freq"},
    {"expert_count", "num_local_experts"},
    {"expert_used_count", "num_experts_per_tok"},
    {"expert_feed_forward_length", "moe_intermediate_size"},
    {"expert_shared_feed_forward_length", "shared_expert_intermediate_size"},
    {"expert_shared_count", "n_shared_experts"},
    {"expert_weights_scale", "routed_scaling_factor"},
    {"expert_weights_norm", "norm_topk_prob"},
    {"expert_group_count", "n_group"},
    {"expert_group_used_count", "topk_group"},
    {"leading_dense_block_count", "first_k_dense_replace"},
};

constexpr Renaming kRopeKeys[] = {
    {"rope.scaling.factor", "factor"},
    {"rope.scaling.original_context_length", "original_max_position_embeddings"},
    {"rope.scaling.yarn_beta_fast", "beta_fast"},
    {"rope.scaling.yarn_beta_slow", "beta_slow"},
    {"rope.scaling.yarn_attn_factor", "attention_factor"},
};

struct Source {
  void copy(std::span<const Renaming> names, Json& out) const {
    for (const auto& [theirs, ours] : names) {
      if (keys.has(theirs)) {
        out.set(ours, keys.json()[theirs]);
      }
    }
  }

  bool has_tensor(std::string_view ending) const {
    return std::ranges::any_of(container->tensors,
                               [&](const auto& entry) { return entry.first.ends_with(ending); });
  }

  std::shared_ptr<const Container> container;
  Config keys;  // of the architecture, less its prefix
};

void keep(const Source& /*source*/, Json& /*config*/) {}

void adjust_llama(const Source& source, Json& config) {
  if (source.keys.integer("expert_count", 0) > 0) {
    config.set("model_type", "mixtral");
  }
}

void adjust_qwen3_moe(const Source& source, Json& config) {
  config.set("norm_topk_prob", source.keys.flag("expert_weights_norm", true));
}

// The file does not say how scores are scaled. Only the 27B models differ, and their depth tells.
void adjust_gemma(const Source& source, Json& config) {
  const Config& keys = source.keys;
  const bool is_27b = keys.size("block_count") == (config["model_type"] == "gemma2" ? 46 : 62);
  config.set("query_pre_attn_scalar",
             is_27b ? keys.size("embedding_length") / keys.size("attention.head_count")
                    : config["head_dim"]);
  if (config["sliding_window"].is_null()) {
    config.set("sliding_window_pattern", 1);
  }
}

void adjust_gpt_oss(const Source& source, Json& config) {
  config.set("intermediate_size", source.keys.size("expert_feed_forward_length"));
  if (Json scaling = config["rope_scaling"]; scaling.is_object()) {
    scaling.set("truncate", false);
    config.set("rope_scaling", std::move(scaling));
  }
}

void adjust_glm4_moe(const Source& source, Json& config) {
  config.set("use_qk_norm", source.has_tensor("attn_q_norm.weight"));
}

void adjust_deepseek(const Source& source, Json& config) {
  constexpr int kSigmoid = 2;
  const Config& keys = source.keys;
  const int rotary_size = keys.size("rope.dimension_count");
  const int query_rank = keys.integer("attention.q_lora_rank", 0);
  const int groups = keys.integer("expert_group_count", 1);
  const bool is_v3 =
      keys.integer("expert_gating_func", 1) == kSigmoid || source.has_tensor("exp_probs_b.bias");
  const Json changes = Json::object({
      {"model_type", is_v3 ? "deepseek_v3" : "deepseek_v2"},
      {"num_key_value_heads", config["num_attention_heads"]},
      {"partial_rotary_factor", Json()},
      {"q_lora_rank", query_rank > 0 ? query_rank : Json()},
      {"qk_rope_head_dim", rotary_size},
      {"qk_nope_head_dim",
       keys.size("attention.key_length_mla", keys.size("attention.key_length")) - rotary_size},
      {"v_head_dim", keys.size("attention.value_length_mla", keys.size("attention.value_length"))},
      {"first_k_dense_replace", keys.integer("leading_dense_block_count", 0)},
      {"routed_scaling_factor", keys.number("expert_weights_scale", 1)},
      {"norm_topk_prob", keys.flag("expert_weights_norm", false)},
      {"n_group", std::max(groups, 1)},
      {"topk_group", std::max(keys.integer("expert_group_used_count", 1), 1)},
      {"topk_method", groups > 1 ? "group_limited_greedy" : "greedy"},
  });
  for (const auto& [key, value] : changes.as_object()) {
    config.set(key, value);
  }
}

struct Architecture {
  std::string_view name;
  std::string_view model_type;
  void (*adjust)(const Source& source, Json& config) = keep;
  Conversion conversion = {};
};

constexpr Architecture kArchitectures[] = {
    {"deepseek2", "deepseek_v2", adjust_deepseek},
    {"gemma2", "gemma2", adjust_gemma, {.offsets_norms = true}},
    {"gemma3", "gemma3_text", adjust_gemma, {.offsets_norms = true}},
    {"glm4moe", "glm4_moe", adjust_glm4_moe},
    {"gpt-oss", "gpt_oss", adjust_gpt_oss},
    {"llama", "llama", adjust_llama, {.pairs_halves = true}},
    {"phi3", "phi3"},
    {"qwen2", "qwen2"},
    {"qwen2moe", "qwen2_moe"},
    {"qwen3", "qwen3"},
    {"qwen3moe", "qwen3_moe", adjust_qwen3_moe},
    {"smollm3", "smollm3", keep, {.pairs_halves = true}},
};

const Architecture& find_architecture(const Container& container) {
  const Json& name = container.metadata["general.architecture"];
  std::vector<std::string> known;
  for (const Architecture& architecture : kArchitectures) {
    if (name == architecture.name) {
      return architecture;
    }
    known.emplace_back(architecture.name);
  }
  throw StartupError("{}: the GGUF architecture {} is not supported; these are: {}",
                     container.origin(), name.dump(), join(known, ", "));
}

Config keys_of(const Container& container, std::string_view architecture) {
  const std::string prefix = format("{}.", architecture);
  Json keys = Json::object();
  for (const auto& [key, value] : container.metadata.as_object()) {
    if (key.starts_with(prefix)) {
      keys.set(key.substr(prefix.size()), value);
    }
  }
  return {std::move(keys), format("{}: {}", container.origin(), architecture)};
}

// Llama 3's and LongRoPE's scalings are stored as a tensor with a divisor for each frequency.
void read_rope_scaling(const Source& source, Json& config) {
  const Config& keys = source.keys;
  for (const std::string name : {"rope_freqs.weight", "rope_factors_short.weight"}) {
    if (source.container->has(name)) {
      const std::vector<float> factors = read_tensor(source.container, name).to_floats();
      config.set("rope_scaling",
                 Json::object({{"rope_type", "longrope"},
                               {"short_factor", Json::array_of(factors)},
                               {"attention_factor", keys.number("rope.scaling.attn_factor", 1)}}));
      config.set("original_max_position_embeddings",
                 keys.size("rope.scaling.original_context_length", keys.size("context_length")));
      return;
    }
  }
  if (const std::string type = keys.text("rope.scaling.type", "none"); type != "none") {
    Json scaling = Json::object({{"rope_type", type}});
    source.copy(kRopeKeys, scaling);
    if (const double rate = 10 * keys.number("rope.scaling.yarn_log_multiplier", 0); rate != 0) {
      scaling.set("mscale", rate);
      scaling.set("mscale_all_dim", rate);
    }
    config.set("rope_scaling", std::move(scaling));
  }
}

void read_attention(const Source& source, Json& config) {
  const Config& keys = source.keys;
  const int head_size = keys.size(
      "attention.key_length", keys.size("embedding_length") / keys.size("attention.head_count"));
  config.set("head_dim", head_size);
  if (const int rotary_size = keys.size("rope.dimension_count", head_size);
      rotary_size != head_size) {
    config.set("partial_rotary_factor", (rotary_size + 0.5) / head_size);  // it is rounded down
  }
  // The llama architecture has no window in llama.cpp, whatever the file says.
  const int window =
      config["model_type"] == "llama" ? 0 : keys.integer("attention.sliding_window", 0);
  config.set("sliding_window", window > 0 ? window : Json());
  config.set("attention_bias", source.has_tensor("attn_q.bias"));
  read_rope_scaling(source, config);
}

// A file has no generation config, and often names only one of the tokens that end a turn.
Json read_end_tokens(const Container& container) {
  constexpr std::array kEndings{"<|eot_id|>",    "<|eom_id|>",      "<|im_end|>", "<end_of_turn>",
                                "<|endoftext|>", "<|end_of_text|>", "<|return|>", "<|call|>"};
  Json ends = Json::array();
  for (const char* role : {"eos", "eot", "eom"}) {
    if (const Json& id = container.metadata[format("tokenizer.ggml.{}_token_id", role)];
        id.is_integer()) {
      ends.push_back(id);
    }
  }
  const Json& tokens = container.metadata["tokenizer.ggml.tokens"];
  const bool ends_with_end = container.metadata["general.architecture"] == "phi3";
  for (size_t id = 0; tokens.is_array() && id < tokens.as_array().size(); ++id) {
    const Json& token = tokens.as_array()[id];
    if (token.is_string() && token.as_string().starts_with('<') &&
        (std::ranges::count(kEndings, token.as_string()) > 0 ||
         (ends_with_end && token == "<|end|>"))) {
      ends.push_back(id);
    }
  }
  return ends;
}

Json list_formats(const Container& container) {
  Json::Object formats;
  for (const auto& [name, entry] : container.tensors) {
    if (const std::string_view format = format_name(entry.type); !format.empty()) {
      formats.emplace_back(name, format);
    }
  }
  return Json::object({{"quant_method", "gguf"}, {"formats", std::move(formats)}});
}

}  // namespace

Conversion conversion_of(const Container& container) {
  return find_architecture(container).conversion;
}

Json read_config(const std::filesystem::path& path) {
  const auto container = std::make_shared<const Container>(path);
  const Architecture& architecture = find_architecture(*container);
  const Source source{container, keys_of(*container, architecture.name)};
  Json config = Json::object({
      {"model_type", architecture.model_type},
      {"vocab_size", read_tensor(container, "token_embd.weight").shape.front()},
      {"num_hidden_layers", source.keys.size("block_count") -
                                std::max(source.keys.integer("nextn_predict_layers", 0), 0)},
      {"tie_word_embeddings", !container->has("output.weight")},
      {"mlp_bias", source.has_tensor("ffn_down.bias")},
      {"eos_token_id", read_end_tokens(*container)},
      {"quantization_config", list_formats(*container)},
  });
  source.copy(kKeys, config);
  read_attention(source, config);
  architecture.adjust(source, config);
  return config;
}

}  // namespace sapwood::gguf
