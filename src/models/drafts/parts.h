// What the draft heads are made of.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "layers/decoder.h"
#include "layers/draft_model.h"
#include "layers/linear.h"

namespace sapwood::drafts {

// Throws a StartupError unless a size of the draft's config equals the target's.
void require_equal(std::string_view key, int drafts, int targets);

// A replicated product, with a bias if the checkpoint has one.
Linear load_projection(const Builder& builder, const std::string& module, int inputs, int outputs);

// Passes float32 rows on to where a product can read them, through a norm if there is one.
class Inlet {
 public:
  Inlet() = default;
  Inlet(const Builder& builder, const NormSettings& settings);

  void write(Step& step, Tensor rows, Tensor output) const;
  Norm norm() const { return norm_; }

 private:
  Norm norm_;
  std::unique_ptr<NormOp> op_;
};

// The checkpoint's `embed_tokens` if it has any, or else the target's.
class Embedding {
 public:
  Embedding(const Builder& builder, const Decoder& target, int width);

  // Of the step's tokens, in float32.
  Tensor operator()(Step& step) const;

 private:
  const Decoder& target_;
  int width_;
  std::unique_ptr<EmbeddingOp> own_;
};

// What every head starts from: each token's embedding, and beside it the state before that token.
struct Pairing {
  Tensor operator()(Step& step, Tensor embedded, Tensor states) const;

  Inlet of_embedding;
  Inlet of_state;
};

// Rows as the input of a product, which applies the norm if there is one.
Normed as_input(Step& step, Tensor rows, const Norm& norm = {});

}  // namespace sapwood::drafts
