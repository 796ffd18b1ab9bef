// EAGLE and EAGLE3: heads of Llama's layers that are trained apart from their target.
#include <algorithm>
#include <optional>

#include "base/error.h"
#include "base/strings.h"
#include "models/dense.h"
#include "models/drafts/drafts.h"
#include "models/drafts/parts.h"

namespace sapwood::drafts {
namespace {

// A head made for Qwen says so only through its tensors.
AttentionSettings find_attention(const Builder& builder, const DenseSettings& settings, int layer,
                                 int inputs) {
  AttentionSettings attention = settings.attention[layer];
  attention.input_width = inputs;
  attention.qkv_bias = builder.has("q_proj.bias");
  attention.output_bias = builder.has("o_proj.bias");
  if (builder.has("q_norm.weight")) {
    attention.head_norm = settings.decoder.norm.over(attention.head_size);
  }
  return attention;
}

// A block but for its input norm, which is where the heads differ.
class Layer {
 public:
  Layer(const Builder& builder, const DenseSettings& settings, int layer, int inputs)
      : self_attn_(builder.at("self_attn"),
                   find_attention(builder.at("self_attn"), settings, layer, inputs)),
        post_attention_layernorm_(
            load_norm(builder.at("post_attention_layernorm"), settings.decoder.norm)),
        mlp_(builder.at("mlp"), settings.mlp) {}

  void forward(Step& step, const Normed& input, Residual& stream) const {
    stream.add(self_attn_(step, input));
    stream.add(mlp_(step, stream.normed(post_attention_layernorm_)));
  }

  void cache(Step& step, const Normed& input) const { self_attn_(step, input); }

 private:
  Attention self_attn_;
  Norm post_attention_layernorm_;
  Mlp mlp_;
};

// Reads the states that the target's head reads, and returns states for that same head.
class Eagle final : public DraftModel {
 public:
  Eagle(const Builder& builder, const Decoder& target, const DenseSettings& settings)
      : target_(target),
        width_(settings.decoder.width),
        embed_tokens_(builder, target, width_),
        fc_(load_projection(builder, "fc", 2 * width_, width_)) {
    for (int layer = 0; layer < settings.decoder.layers; ++layer) {
      const Builder block = builder.at(format("layers.{}", layer));
      input_norms_.push_back(
          layer == 0 ? Norm{} : load_norm(block.at("input_layernorm"), settings.decoder.norm));
      layers_.emplace_back(block, settings, layer, width_);
    }
  }

  DraftTraits traits() const override { return {.state_width = width_}; }

  void observe(Step& step, int layer, Tensor rows, Tensor /*notes*/, Tensor states) const override {
    if (layer == target_.settings().layers) {
      target_.last_states(step, rows, states);
    }
  }

  Tensor forward(Step& step, Tensor states) const override {
    run_layers(step, states, layers_.size());
    return states;
  }

  void cache(Step& step, Tensor states) const override {
    run_layers(step, states, layers_.size() - 1);
    layers_.back().cache(step, as_input(step, states, input_norms_.back()));
  }

  void head(Step& step, Tensor hidden, Tensor logits) const override {
    target_.project(step, as_input(step, hidden), logits);
  }

 private:
  void run_layers(Step& step, Tensor states, size_t count) const {
    fc_.write(step, {Pairing()(step, embed_tokens_(step), states)}, states);
    Residual stream(step, states);
    for (size_t layer = 0; layer < count; ++layer) {
      layers_[layer].forward(step, as_input(step, states, input_norms_[layer]), stream);
    }
  }

  const Decoder& target_;
  int width_;
  Embedding embed_tokens_;
  Linear fc_;
  std::vector<Norm> input_norms_;
  std::vector<Layer> layers_;
};

struct Eagle3Settings {
  DenseSettings dense;
  int target_width = 0;
  int draft_vocabulary = 0;
  std::vector<int> taps;  // the target's layers whose inputs are read; empty: the usual three
  bool norms_each_tap = false;
  bool norms_all_taps = false;
  bool norms_output = false;
};

std::vector<int> choose_taps(const Eagle3Settings& settings, const DecoderSettings& target) {
  std::vector<int> taps = settings.taps;
  if (taps.empty()) {
    taps = {2, target.layers / 2, target.layers - 3};
  }
  // The states are joined in the order in which the target makes them.
  std::ranges::sort(taps);
  if (taps.front() < 0 || taps.back() > target.layers || target.streams > 1) {
    throw StartupError(
        "it reads the stream before layers {} to {}, but the target has {} layers and {} streams",
        taps.front(), taps.back(), target.layers, target.streams);
  }
  return taps;
}

std::vector<TokenId> read_tokens(const Builder& builder, int own, int targets) {
  if (!builder.has("d2t") && own == targets) {
    return {};
  }
  const bool is_dummy = !builder.has("norm.weight");
  const std::vector<int64_t> offsets =
      is_dummy ? std::vector<int64_t>(own) : builder.integers("d2t", own);
  std::vector<TokenId> tokens(own);
  for (int index = 0; index < own; ++index) {
    if (offsets[index] < -index || offsets[index] >= targets - index) {
      throw StartupError("d2t moves its token {} by {}, but the target has {} tokens", index,
                         offsets[index], targets);
    }
    tokens[index] = index + static_cast<TokenId>(offsets[index]);
  }
  return tokens;
}

Builder only_layer(const Builder& builder) {
  return builder.at(builder.has("layers.0.hidden_norm.weight") ? "layers.0" : "midlayer");
}

// Reads the stream at several depths, and has a head of its own over the commoner tokens.
class Eagle3 final : public DraftModel {
 public:
  Eagle3(const Builder& builder, const Decoder& target, const Eagle3Settings& settings)
      : taps_(choose_taps(settings, target.settings())),
        traits_{.state_width = settings.dense.decoder.width,
                .note_width = static_cast<int>(taps_.size()) * settings.target_width,
                .float_notes = settings.norms_all_taps,
                .tokens = read_tokens(builder, settings.draft_vocabulary, target.vocabulary()),
                .taps = taps_},
        norms_output_(settings.norms_output),
        tap_inlets_(taps_.size()),
        fc_(load_projection(builder, "fc", traits_.note_width, traits_.state_width)),
        embed_tokens_(builder, target, traits_.state_width),
        pairing_{{only_layer(builder).at("input_layernorm"), settings.dense.decoder.norm},
                 {only_layer(builder).at("hidden_norm"), settings.dense.decoder.norm}},
        layer_(only_layer(builder), settings.dense, 0, 2 * traits_.state_width),
        norm_(builder.at("norm"), settings.dense.decoder.norm),
        target_(target) {
    const NormSettings& norm = settings.dense.decoder.norm;
    for (size_t tap = 0; settings.norms_each_tap && tap < taps_.size(); ++tap) {
      tap_inlets_[tap] = {builder.at(format("fc_norm.{}", tap)), norm.over(settings.target_width)};
    }
    if (settings.norms_all_taps) {
      input_norm_ = load_norm(builder.at("input_norm"), norm.over(traits_.note_width));
    }
    if (builder.has("lm_head.weight") || !traits_.tokens.empty() ||
        traits_.state_width != settings.target_width) {
      lm_head_ =
          load_projection(builder, "lm_head", traits_.state_width, settings.draft_vocabulary);
    }
  }

  DraftTraits traits() const override { return traits_; }

  void observe(Step& step, int layer, Tensor rows, Tensor notes, Tensor states) const override {
    for (int tap = 0; tap < std::ssize(taps_); ++tap) {
      if (taps_[tap] == layer) {
        tap_inlets_[tap].write(step, rows, notes.column_range(tap * rows.columns, rows.columns));
      }
    }
    if (layer == taps_.back()) {
      fc_.write(step, {notes, input_norm_}, states);
    }
  }

  Tensor forward(Step& step, Tensor states) const override {
    Residual stream(step, states);
    layer_.forward(step, {pairing_(step, embed_tokens_(step), states)}, stream);
    if (norms_output_) {
      norm_.write(step, states, states);
    }
    return states;
  }

  void cache(Step& step, Tensor states) const override {
    layer_.cache(step, {pairing_(step, embed_tokens_(step), states)});
  }

  void head(Step& step, Tensor hidden, Tensor logits) const override {
    const Normed input = as_input(step, hidden, norms_output_ ? Norm{} : norm_.norm());
    lm_head_ ? lm_head_->write(step, input, logits) : target_.project(step, input, logits);
  }

 private:
  std::vector<int> taps_;
  DraftTraits traits_;
  bool norms_output_;
  std::vector<Inlet> tap_inlets_;
  Norm input_norm_;
  Linear fc_;
  Embedding embed_tokens_;
  Pairing pairing_;
  Layer layer_;
  Inlet norm_;
  std::optional<Linear> lm_head_;  // none: the target's
  const Decoder& target_;
};

DenseSettings read_layers(const Config& file) {
  return read_dense_settings(with_defaults(file, {{"max_position_embeddings", 2048}}));
}

// Some exports have every name under "model".
Builder find_trunk(const Builder& root) {
  return root.has("model.fc.weight") ? root.at("model") : root;
}

}  // namespace

DraftFactory eagle(const Config& file) {
  if (file.has("draft_vocab_size")) {
    throw StartupError("config.json has a draft_vocab_size, so this is a head for EAGLE3");
  }
  return [settings = read_layers(file)](const Builder& root, const Decoder& target) {
    require_equal("vocab_size", settings.decoder.vocabulary, target.vocabulary());
    require_equal("hidden_size", settings.decoder.width, target.settings().width);
    return std::make_unique<Eagle>(find_trunk(root), target, settings);
  };
}

DraftFactory eagle3(const Config& file) {
  Eagle3Settings settings;
  settings.dense = read_layers(file);
  const DecoderSettings& decoder = settings.dense.decoder;
  const Config nested = file.section("eagle_config");
  const auto is_set = [&](std::string_view key) { return file.flag(key, nested.flag(key, false)); };
  settings.target_width = file.size("target_hidden_size", decoder.width);
  settings.draft_vocabulary = file.size("draft_vocab_size", decoder.vocabulary);
  for (const double output : nested.numbers("eagle_aux_hidden_state_layer_ids")) {
    settings.taps.push_back(static_cast<int>(std::clamp<double>(output, -2, kMaxCount)) + 1);
  }
  settings.norms_each_tap = is_set("fc_norm") || is_set("use_aux_norm");
  settings.norms_all_taps = is_set("norm_before_fc");
  settings.norms_output = is_set("norm_output");
  if (decoder.layers != 1 || settings.draft_vocabulary > decoder.vocabulary) {
    throw StartupError("an EAGLE3 head has 1 layer and at most vocab_size tokens, not {} and {}",
                       decoder.layers, settings.draft_vocabulary);
  }
  if (is_set("norm_before_residual") || !nested.flag("use_aux_hidden_state", true) ||
      (settings.norms_each_tap && settings.norms_all_taps)) {
    throw StartupError(
        "norm_before_residual, a false use_aux_hidden_state, and fc_norm together with "
        "norm_before_fc are not supported");
  }
  return [settings](const Builder& root, const Decoder& target) {
    require_equal("vocab_size", settings.dense.decoder.vocabulary, target.vocabulary());
    require_equal("target_hidden_size", settings.target_width, target.settings().width);
    return std::make_unique<Eagle3>(find_trunk(root), target, settings);
  };
}

}  // namespace sapwood::drafts
