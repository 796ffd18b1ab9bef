// The settings that dense decoders spell alike. A family reads these, then states how it differs.
#pragma once

#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "checkpoint/config.h"
#include "layers/attention.h"
#include "layers/decoder.h"
#include "layers/feed_forward.h"
#include "models/families.h"

namespace sapwood {

struct DenseSettings {
  DecoderSettings decoder;
  std::vector<AttentionSettings> attention;  // for each layer
  MlpSettings mlp;
  int context_tokens = 0;
  int extended_context_tokens = 0;

  // Takes the place of the MLP in the layers listed.
  std::optional<MoeSettings> moe;
  std::vector<int> moe_layers;

  void use_experts(const MoeSettings& settings, const std::function<bool(int layer)>& is_sparse);
  FeedForwardSettings feed_forward(int layer) const;
};

struct DenseConventions {
  // Whether a layer has the sliding window, in configs that do not list `layer_types`.
  std::function<bool(int layer)> slides = [](int) { return false; };
  std::string_view activation_key = "hidden_act";
  bool allows_partial_rotary = false;
};

// Far above any real model, and low enough that no sum or product of sizes overflows.
inline constexpr int kMaxCount = 1 << 12;  // layers, heads, and the dimensions of a head
inline constexpr int kMaxWidth = 1 << 24;

int bounded_size(const Config& config, std::string_view key, int limit);

DecoderSettings read_decoder(const Config& config);

// Fills in the keys that the file leaves out. A key that is null stays so: it turns a feature off.
Config with_defaults(const Config& file, std::initializer_list<Json::Member> defaults);

DenseSettings read_dense_settings(const Config& config, const DenseConventions& conventions = {});

// A decoder whose layers are `FamilyBlock(builder, settings, layer)`.
template <class FamilyBlock>
Blueprint dense_blueprint(const DenseSettings& settings) {
  const auto build = [settings](const Builder& root) {
    const auto make_block = [&](const Builder& builder, int layer) {
      return std::make_unique<FamilyBlock>(builder, settings, layer);
    };
    return std::make_unique<Decoder>(root, settings.decoder, make_block);
  };
  return {.vocabulary = settings.decoder.vocabulary,
          .context_tokens = settings.context_tokens,
          .build = build,
          .extended_context_tokens = settings.extended_context_tokens};
}

}  // namespace sapwood
