// A decoder-only language model: an embedding, a stack of blocks, a norm and a head. What a block
// holds is up to its family.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "layers/adapted.h"
#include "layers/builder.h"
#include "layers/model.h"
#include "layers/norm.h"
#include "layers/residual.h"

namespace sapwood {

class Block {
 public:
  virtual ~Block() = default;

  virtual void forward(Step& step, Residual& stream) const = 0;
};

// The builder is at the block's own place in the checkpoint.
using BlockFactory = std::function<std::unique_ptr<Block>(const Builder& builder, int layer)>;

struct DecoderNames {
  // Where checkpoints keep all but the head. The first that has the final norm is taken.
  std::vector<std::string> trunks = {"model"};
  std::string embedding = "embed_tokens";
  std::string norm = "norm";
};

struct DecoderSettings {
  int vocabulary = 0;
  int width = 0;
  int layers = 0;
  NormSettings norm;
  bool tied_head = false;
  float embedding_scale = 1;
  float logit_cap = 0;  // 0: none
  int streams = 1;  // of the residual: each starts as the embedding, and the head reads their mean
  DecoderNames names;
};

class Decoder final : public Model {
 public:
  Decoder(const Builder& builder, const DecoderSettings& settings, const BlockFactory& make_block);

  int vocabulary() const override { return settings_.vocabulary; }
  int first_layer() const override { return own_layers_.first; }
  Tensor forward(Step& step) const override;
  void head(Step& step, Tensor hidden, Tensor logits) const override;
  void last_states(Step& step, Tensor hidden, Tensor states) const override;

  // For draft heads, which share both ends of their target, but not its adapters.
  const DecoderSettings& settings() const { return settings_; }
  Tensor embed(Step& step) const { return embed(step, std::nullopt); }
  void project(Step& step, const Normed& input, Tensor logits) const {
    project(step, input, logits, {});
  }

 private:
  void adapt_ends(const Builder& builder);
  Tensor embed(Step& step, const std::optional<LowRankSite>& site) const;
  void project(Step& step, const Normed& input, Tensor logits, const AdaptedProduct& adapted) const;
  void load_embedding_and_head(const Builder& builder, const std::string& embedding_name);
  bool is_last_stage() const { return stage_.index == stage_.peers - 1; }
  Tensor open_stream(Step& step, Tensor tapped) const;
  void pass_on(Step& step, int from_stage, Tensor stream, Tensor tapped) const;
  void show(Step& step, int layer, Tensor rows, Tensor tapped) const;
  Tensor mix_streams(Step& step, const float* weights, Tensor rows, int output_streams) const;

  DecoderSettings settings_;
  Peer stage_;
  Portion own_layers_;  // of this stage; the first has the embedding, and the last the head
  Tensor selection_;    // of sparse attention, if it travels between stages
  int embedded_unit_ = 1;
  std::vector<int> taps_;     // the layers whose inputs come to or leave this stage, for a draft
  Portion embedded_columns_;  // that this rank looks up
  Portion scored_tokens_;     // whose logits it computes
  std::unique_ptr<EmbeddingOp> embed_tokens_;
  std::vector<std::unique_ptr<Block>> layers_;
  Norm norm_;
  std::unique_ptr<NormOp> norm_op_;  // the head applies the norm itself
  std::unique_ptr<LinearOp> lm_head_;
  std::optional<LowRankSite> embedding_site_;
  AdaptedProduct adapted_head_;

  // Only with several streams.
  std::unique_ptr<StreamMixOp> mix_;
  const float* copying_weights_ = nullptr;
  const float* averaging_weights_ = nullptr;
};

}  // namespace sapwood
