// Multi-token prediction, which SGLang calls NEXTN: one block of the target's own kind between the
// target's embedding and its head. It reads and returns states that have passed their final norm.
#include <algorithm>

#include "base/strings.h"
#include "models/drafts/drafts.h"
#include "models/drafts/parts.h"

namespace sapwood::drafts {
namespace {

struct Names {
  std::string module;
  std::string block;
  std::string embedding_norm;
  std::string state_norm;
  std::string projection;
  std::string norm;
};

// A checkpoint of the predictor alone has it as layer 0.
Names find_names(const Builder& root, PredictorSettings::Layout layout,
                 const DecoderSettings& target) {
  if (layout == PredictorSettings::Layout::kQwen) {
    return {"mtp", "mtp.layers.0", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"};
  }
  std::vector<std::string> modules;
  for (const std::string& trunk : target.names.trunks) {
    modules.push_back(format("{}.layers.{}", trunk, target.layers));
    modules.push_back(format("{}.layers.0", trunk));
  }
  const auto found = std::ranges::find_if(
      modules, [&](const std::string& module) { return root.at(module).has("enorm.weight"); });
  const std::string& module = found == modules.end() ? modules.front() : *found;
  return {module, module, "enorm", "hnorm", "eh_proj", "shared_head.norm"};
}

template <class FamilyAttention>
class Predictor final : public DraftModel {
 public:
  Predictor(const Builder& root, const Decoder& target, const Names& names, const auto& attention,
            const FeedForwardSettings& mlp)
      : target_(target),
        pairing_{{root.at(names.module).at(names.embedding_norm), norm_settings()},
                 {root.at(names.module).at(names.state_norm), norm_settings()}},
        projection_(load_projection(root.at(names.module), names.projection, 2 * width(), width())),
        input_layernorm_(load_norm(root.at(names.block).at("input_layernorm"), norm_settings())),
        self_attn_(root.at(names.block).at("self_attn"), attention),
        post_attention_layernorm_(
            load_norm(root.at(names.block).at("post_attention_layernorm"), norm_settings())),
        mlp_(root.at(names.block).at("mlp"), mlp),
        norm_(root.at(names.module).at(names.norm), norm_settings()) {}

  DraftTraits traits() const override { return {.state_width = width()}; }

  void observe(Step& step, int layer, Tensor rows, Tensor /*notes*/, Tensor states) const override {
    if (layer == target_.settings().layers) {
      target_.last_states(step, rows, states);
    }
  }

  Tensor forward(Step& step, Tensor states) const override {
    Residual stream = open(step, states);
    stream.add(self_attn_(step, stream.normed(input_layernorm_)));
    stream.add(mlp_(step, stream.normed(post_attention_layernorm_)));
    norm_.write(step, states, states);
    return states;
  }

  void cache(Step& step, Tensor states) const override {
    self_attn_(step, open(step, states).normed(input_layernorm_));
  }

  void head(Step& step, Tensor hidden, Tensor logits) const override {
    target_.project(step, as_input(step, hidden), logits);
  }

 private:
  int width() const { return target_.settings().width; }
  const NormSettings& norm_settings() const { return target_.settings().norm; }

  Residual open(Step& step, Tensor states) const {
    projection_.write(step, {pairing_(step, target_.embed(step), states)}, states);
    return {step, states};
  }

  const Decoder& target_;
  Pairing pairing_;
  Linear projection_;
  Norm input_layernorm_;
  FamilyAttention self_attn_;
  Norm post_attention_layernorm_;
  FeedForward mlp_;
  Inlet norm_;
};

}  // namespace

DraftFactory predictor(PredictorSettings settings) {
  auto* latent = std::get_if<LatentAttentionSettings>(&settings.attention);
  if (latent != nullptr && latent->indexer) {
    latent->indexer->shared = false;  // it has no earlier layer to share with
  }
  return [settings](const Builder& root, const Decoder& target) -> std::unique_ptr<DraftModel> {
    const Names names = find_names(root, settings.layout, target.settings());
    if (const auto* plain = std::get_if<AttentionSettings>(&settings.attention)) {
      return std::make_unique<Predictor<Attention>>(root, target, names, *plain, settings.mlp);
    }
    return std::make_unique<Predictor<LatentAttention>>(
        root, target, names, std::get<LatentAttentionSettings>(settings.attention), settings.mlp);
  };
}

}  // namespace sapwood::drafts
