// What the families with recurrent layers share.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "layers/recurrent.h"
#include "models/dense.h"

namespace sapwood {

inline constexpr std::string_view kLinearAttention = "linear_attention";

// The sublayer of a block that is recurrent in some layers and attends in others.
template <class FamilyAttention>
class Mixer {
 public:
  template <class Sublayer>
  explicit Mixer(Sublayer sublayer) : sublayer_(std::move(sublayer)) {}

  PendingProduct operator()(Step& step, const Normed& input) const {
    return std::visit([&](const auto& sublayer) { return sublayer(step, input); }, sublayer_);
  }

 private:
  std::variant<Recurrent, FamilyAttention> sublayer_;
};

// Replaces keys, so that settings which a family spells its own way can be read like any other's.
Config with_values(const Config& file, std::initializer_list<Json::Member> values);

// The list at `key`, which is empty if absent, and otherwise has one of `known` for each layer.
std::vector<std::string> read_layer_list(const Config& config, std::string_view key, int layers,
                                         std::initializer_list<std::string_view> known);

struct RecurrentKeys {
  std::string_view key_heads;
  std::string_view value_heads;
  std::string_view key_size;
  std::string_view value_size;
  std::string_view taps;
  std::string_view activation = "hidden_act";
};

RecurrentSettings read_recurrent(const Config& config, RecurrenceRule rule,
                                 const RecurrentKeys& keys, const NormSettings& norm);

// A decoder whose layers are `FamilyBlock(builder, settings, layer)`.
template <class FamilyBlock, class Settings>
Blueprint hybrid_blueprint(const Settings& settings, const DecoderSettings& decoder,
                           int context_tokens) {
  const auto build = [settings, decoder](const Builder& root) {
    return std::make_unique<Decoder>(root, decoder, [&](const Builder& builder, int layer) {
      return std::make_unique<FamilyBlock>(builder, settings, layer);
    });
  };
  return {decoder.vocabulary, context_tokens, build};
}

}  // namespace sapwood
