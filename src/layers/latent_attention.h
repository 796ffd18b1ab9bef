// The multi-head latent attention sublayer, dense or with DeepSeek's sparse attention.
#pragma once

#include <memory>
#include <optional>

#include "layers/latent_adapters.h"
#include "layers/linear.h"
#include "layers/norm.h"
#include "layers/rope.h"
#include "layers/stripes.h"

namespace sapwood {

struct IndexerSettings {
  int heads = 0;
  int head_size = 0;
  Sparsity sparsity;
  bool interleaved = false;
  bool shared = false;  // the layer has no indexer, and keeps the choice of the last one that has
};

struct LatentAttentionSettings {
  int width = 0;
  int heads = 0;
  int query_rank = 0;  // 0: queries are projected directly
  int latent_size = 0;
  int content_size = 0;  // the dimensions of a head's query and key that do not rotate
  int value_size = 0;
  float scale = 0;    // of query-key products
  float epsilon = 0;  // of the norms on both low-rank projections
  std::optional<Rope> rope;
  bool interleaved = false;  // rotation pairs neighbouring dimensions
  bool bias = false;
  std::optional<IndexerSettings> indexer;  // needs a query rank

  int rotary_size() const { return rope ? rope->rotary_size() : 0; }
};

class LatentAttention {
 public:
  LatentAttention(const Builder& builder, LatentAttentionSettings settings);

  PendingProduct operator()(Step& step, const Normed& input) const;

 private:
  // Projections of one input that run as a single product, and the columns that each one gets.
  class Stack;
  struct Columns {
    int first = 0;
    int count = 0;

    Tensor of(Tensor tensor) const { return tensor.column_range(first, count); }
  };
  struct Product {
    std::unique_ptr<LinearOp> op;
    int outputs = 0;
    AdaptedProduct adapted;

    Tensor operator()(Step& step, const Normed& input, bool as_floats) const;
  };
  struct Indexer {
    std::unique_ptr<IndexerOp> op;
    ClaimId key_plane;
    ClaimId member_plane;  // valid only with pools
    Columns queries;
    Columns keys;
    Columns gates;
    Columns weights;
  };

  void load_queries(const Builder& builder, Stack& down, Stack& up);
  void load_cache(const Builder& builder, Stack& down);
  void load_indexer(const Builder& builder, const IndexerSettings& indexer, Stack& down, Stack& up);
  void load_head_products(const Builder& builder);
  void select(Step& step, Tensor down, Tensor up, Tensor angles) const;
  void attend(Step& step, LatentAttentionArguments arguments) const;

  LatentAttentionSettings settings_;
  int heads_;        // on this rank, which has all of the latents and of the indexer
  RotaryId rotary_;  // not valid if nothing rotates
  int group_;
  ClaimId plane_;
  Tensor selection_;  // only if sparse

  Product down_;  // from the stream
  Product up_;    // from the low-rank queries, if there are any
  Norm query_norm_;
  Columns low_rank_queries_;
  Columns rows_;
  Columns content_queries_;
  Columns rotary_queries_;
  Indexer indexer_;  // has no op unless this layer chooses
  std::unique_ptr<HeadProductOp> absorb_;
  std::unique_ptr<LatentAttentionOp> op_;
  std::optional<Stripes> stripes_;
  std::unique_ptr<HeadProductOp> expand_;
  HeadSites head_sites_;
  Linear o_proj_;
};

}  // namespace sapwood
