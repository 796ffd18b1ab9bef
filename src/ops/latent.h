// Multi-head latent attention, in its absorbed form, and the indexer that makes it sparse.
//
// A token caches one row for all heads: a latent, then a rotary key. The row is every head's key,
// and its latent is every head's value. A product for each head takes queries into the latent's
// space, and another takes the results out of it.
#pragma once

#include <cstdint>
#include <vector>

#include "ops/attention.h"
#include "ops/linear.h"

namespace sapwood {

// Its matrix has one part for each head, all of one shape.
class HeadProductOp : public Op {
 public:
  // Each part multiplies its own columns of `input`, [tokens, heads * inputs], into its own columns
  // of `output`. Both are of the activation type.
  virtual void run(Tensor input, Tensor output) const = 0;
};

// Numbers the positions of one sequence as rows of a plane: page * page_tokens + offset.
struct CacheRows {
  const int32_t* pages = nullptr;
  int page_shift = 0;  // log2 of the tokens in a page

  constexpr int32_t operator[](int position) const {
    return (pages[position >> page_shift] << page_shift) + (position & ((1 << page_shift) - 1));
  }
};

// Which positions a token attends to. They are chosen in whole pools of adjacent positions, and
// those of the token's unfinished pool always count. A token of a tree counts the positions of its
// path; see ops/tree_mask.h.
struct Sparsity {
  int top_tokens = 0;   // a multiple of the pool; 0: all positions
  int pool_tokens = 1;  // a power of two

  constexpr explicit operator bool() const { return top_tokens > 0; }
  constexpr int top_pools() const { return top_tokens / pool_tokens; }
  constexpr int most_attended() const { return top_tokens + pool_tokens - 1; }

  constexpr int finished_pools(int position) const { return (position + 1) / pool_tokens; }
  constexpr bool leaves_out(int position) const {
    return top_tokens > 0 && finished_pools(position) > top_pools();
  }
  constexpr int attended(int position) const {
    return leaves_out(position) ? top_tokens + (position + 1) % pool_tokens : position + 1;
  }
};

struct LatentAttentionSpec {
  int heads = 0;
  int latent_size = 0;
  int rotary_size = 0;  // may be 0; dimension i pairs with i + rotary_size / 2
  float scale = 0;      // of query-key products
  Norm latent_norm;
  Sparsity sparsity;
  Stripe stripe;  // of the rows that it caches and reads; a selection numbers those of all stripes

  constexpr int row_size() const { return latent_size + rotary_size; }
};

struct LatentCacheArguments {
  const Batch& batch;
  int group = 0;  // whose page tables to use
  PlaneView plane;
  Tensor angles;          // from RotaryOp; unused if nothing rotates
  Tensor rows;            // [tokens, row_size] float32 or of the activation type
  Tensor rotary_queries;  // [tokens, heads * rotary_size]
};

// Stale pages and unwritten rows hold any bits at all, and may not reach the output.
struct LatentAttentionArguments {
  const Batch& batch;
  int group = 0;
  PlaneView plane;
  Tensor selection;       // from IndexerOp, if the spec is sparse
  Tensor rotary_queries;  // rotated
  Tensor latents;         // [tokens, heads * latent_size] the queries, which the outputs replace
  Tensor log_totals;      // float32 [tokens, heads] of the softmaxes; only with a stripe
};

class LatentAttentionOp : public Op {
 public:
  virtual Plane plane() const = 0;

  // Normalizes, rotates and caches each token's row, and rotates its queries in place.
  virtual void run(const LatentCacheArguments& arguments) const = 0;
  // Attends, once the step's rows are cached.
  virtual void run(const LatentAttentionArguments& arguments) const = 0;
};

// A token scores a pool as the sum over heads of weight * max(0, query . key). A position's key is
// layer-normalized and rotated. A pool's key mixes those of its positions, with a softmax over
// gate + pool_bias in each dimension.
struct IndexerSpec {
  int heads = 0;
  int head_size = 0;
  int rotary_size = 0;  // leading dimensions that rotate
  Sparsity sparsity;
  Norm key_norm;                     // applied once the mean is taken off
  const float* key_bias = nullptr;   // [head_size]
  const float* pool_bias = nullptr;  // [pool_tokens, head_size] if a pool has several positions

  constexpr bool pools() const { return sparsity.pool_tokens > 1; }
};

struct IndexerArguments {
  const Batch& batch;
  int group = 0;
  PlaneView key_plane;
  PlaneView member_plane;  // only with pools
  Tensor angles;
  Tensor keys;     // float32 [tokens, head_size]
  Tensor gates;    // float32 [tokens, head_size] only with pools
  Tensor weights;  // float32 [tokens, heads]
  Tensor queries;  // [tokens, heads * head_size] may be overwritten
  // int32 [tokens, most_attended]. A token's first `attended` entries become the cache rows of its
  // positions, in their order. Among pools that tie, the earlier ones are chosen.
  Tensor selection;
};

struct IndexPoolArguments {
  const Batch& batch;
  int group = 0;
  PlaneView key_plane;
  PlaneView member_plane;
};

class IndexerOp : public Op {
 public:
  // A key for each pool; then, only with pools, the key and gate of each position.
  virtual std::vector<Plane> planes() const = 0;

  virtual void run(const IndexerArguments& arguments) const = 0;
  // Only with pools, and once a tree's path has moved its members: makes the keys of the pools that
  // end at the batch's positions again.
  virtual void run(const IndexPoolArguments& arguments) const = 0;
};

}  // namespace sapwood
