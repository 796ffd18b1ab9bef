#include "models/latent.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <string>

#include "base/error.h"
#include "models/dense.h"

namespace sapwood {
namespace {

// Configs list the types, give them as letters, or give the period of the full ones.
std::vector<std::string> read_indexer_types(const Config& config, int layers) {
  if (config.has("indexer_types")) {
    return config.texts("indexer_types");
  }
  constexpr std::string_view kPattern = "index_topk_pattern";
  if (config.has(kPattern) && config.json().find(kPattern)->is_array()) {
    return config.texts(kPattern);
  }
  std::vector<std::string> types;
  for (const char letter : config.text(kPattern, "")) {
    types.push_back(letter == 'F' ? "full" : letter == 'S' ? "shared" : std::string(1, letter));
  }
  const int period = std::max(config.integer("index_topk_freq", 1), 1);
  const int64_t offset = config.integer("index_skip_topk_offset", 2);
  for (int layer = 0; layer < layers && !config.has(kPattern); ++layer) {
    types.emplace_back(std::max<int64_t>(layer - offset + 1, 0) % period == 0 ? "full" : "shared");
  }
  return types;
}

Sparsity read_sparsity(const Config& config) {
  const Sparsity sparsity{bounded_size(config, "index_topk", kMaxWidth),
                          config.size("index_kpool", 1)};
  if (!std::has_single_bit<unsigned>(sparsity.pool_tokens) ||
      sparsity.top_tokens % sparsity.pool_tokens != 0) {
    throw StartupError(
        "config.json: index_kpool ({}) must be a power of two that divides index_topk ({})",
        sparsity.pool_tokens, sparsity.top_tokens);
  }
  if (sparsity.pool_tokens > 1 && !config.flag("index_kpool_always_select_tail", true)) {
    throw StartupError(
        "config.json: index_kpool_always_select_tail is false, which is not supported");
  }
  return sparsity;
}

}  // namespace

LatentAttentionSettings read_latent_attention(const Config& config) {
  LatentAttentionSettings settings{
      .width = config.size("hidden_size"),
      .heads = bounded_size(config, "num_attention_heads", kMaxCount),
      .query_rank = config.has("q_lora_rank") ? bounded_size(config, "q_lora_rank", kMaxCount) : 0,
      .latent_size = bounded_size(config, "kv_lora_rank", kMaxCount),
      .content_size = bounded_size(config, "qk_nope_head_dim", kMaxCount),
      .value_size = bounded_size(config, "v_head_dim", kMaxCount),
      .epsilon = 1e-6F,
      .interleaved = true,
      .bias = config.flag("attention_bias", false),
  };
  if (const int kv_heads = config.size("num_key_value_heads", settings.heads);
      kv_heads != settings.heads) {
    throw StartupError(
        "config.json: latent attention needs num_key_value_heads ({}) to equal "
        "num_attention_heads ({})",
        kv_heads, settings.heads);
  }
  double sharpness = 1;
  if (config.integer("qk_rope_head_dim", -1) != 0) {
    const int rotary_size = bounded_size(config, "qk_rope_head_dim", kMaxCount);
    settings.rope = read_rope(config, kFullAttention, rotary_size);
    if (settings.rope->spec.chunks) {
      throw StartupError("config.json: latent attention has no dual_chunk_attention_config");
    }
    if (settings.rotary_size() != rotary_size) {
      throw StartupError("config.json: partial_rotary_factor is not supported in this family");
    }
    sharpness = settings.rope->all_dimension_scale;
  }
  settings.scale =
      static_cast<float>(sharpness / std::sqrt(settings.content_size + settings.rotary_size()));
  return settings;
}

std::vector<IndexerSettings> read_indexers(const Config& config,
                                           const LatentAttentionSettings& attention, int layers) {
  IndexerSettings indexer{.heads = bounded_size(config, "index_n_heads", kMaxCount),
                          .head_size = bounded_size(config, "index_head_dim", kMaxCount),
                          .sparsity = read_sparsity(config)};
  if (attention.query_rank == 0) {
    throw StartupError("config.json: sparse attention needs a q_lora_rank");
  }
  if (indexer.head_size < attention.rotary_size()) {
    throw StartupError("config.json: index_head_dim ({}) is less than qk_rope_head_dim ({})",
                       indexer.head_size, attention.rotary_size());
  }
  const std::vector<std::string> types = read_indexer_types(config, layers);
  if (std::ssize(types) < layers) {
    throw StartupError("config.json: indexer_types has {} entries for {} layers", types.size(),
                       layers);
  }
  std::vector<IndexerSettings> indexers;
  for (int layer = 0; layer < layers; ++layer) {
    indexer.shared = types[layer] == "shared";
    if (!indexer.shared && types[layer] != "full") {
      throw StartupError("config.json: indexer_types has \"{}\", which is neither full nor shared",
                         types[layer]);
    }
    indexers.push_back(indexer);
  }
  return indexers;
}

}  // namespace sapwood
