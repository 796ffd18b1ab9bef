// A decoder-only language model: an embedding, a stack of blocks, a norm and a head. What a block
// holds is up to its family.
#pragma once

#include <functional>
#include <memory>
#include <vector>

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

struct DecoderSettings {
  int vocabulary = 0;
  int width = 0;
  int layers = 0;
  NormSettings norm;
  bool tied_head = false;
  float embedding_scale = 1;
  float logit_cap = 0;  // 0: none
};

class Decoder final : public Model {
 public:
  Decoder(const Builder& builder, const DecoderSettings& settings, const BlockFactory& make_block);

  int vocabulary() const override { return settings_.vocabulary; }
  Tensor forward(Step& step) const override;
  void head(Step& step, Tensor hidden, Tensor logits) const override;

 private:
  void load_embedding_and_head(const Builder& builder);

  DecoderSettings settings_;
  std::unique_ptr<EmbeddingOp> embed_tokens_;
  std::vector<std::unique_ptr<Block>> layers_;
  Norm norm_;
  std::unique_ptr<LinearOp> lm_head_;
};

}  // namespace sapwood
