// Rotary positions and causal grouped-query attention over a paged cache.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "format/cache_layout.h"
#include "format/tensor.h"
#include "ops/batch.h"
#include "ops/dual_chunk.h"
#include "ops/norm.h"
#include "ops/op.h"
#include "ops/stripe.h"

namespace sapwood {

struct RotarySpec {
  std::vector<float> frequencies;  // radians per position, one for each pair of dimensions
  float magnitude = 1;             // scales cosines and sines alike
  DualChunk chunks;

  int columns() const { return 2 * static_cast<int>(frequencies.size()) * chunks.rotations(); }
  bool operator==(const RotarySpec&) const = default;
};

// Runs once in a step; all layers with the same spec share the result.
class RotaryOp : public Op {
 public:
  // `angles` is float32 [tokens, rotations, 2 * pairs]: the cosines of
  // float32(position * frequency), then the sines.
  virtual void run(const Batch& batch, Tensor angles) const = 0;
};

struct AttentionSpec {
  int query_heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int rotary_size = 0;  // leading dimensions that rotate; i pairs with i + rotary_size / 2
  float scale = 0;      // of query-key products
  float soft_cap = 0;   // if positive, a scaled product s becomes cap * tanh(s / cap)
  int window = 0;       // if positive, position p reads only p - window + 1 to p
  Norm query_norm;      // over each head, before rotation
  Norm key_norm;
  const float* sinks = nullptr;  // [query_heads] one more logit in each softmax, with no value
  DualChunk chunks;              // as in the RotarySpec; only if whole heads rotate
  // A cache of 8-bit codes holds keys and values times the inverses of these. Others ignore them.
  float key_scale = 1;
  float value_scale = 1;
  Stripe stripe;  // of the positions that it caches and reads; never with chunks

  int qkv_size() const { return (query_heads + 2 * kv_heads) * head_size; }
};

// One layer's share of a plane: page p starts at `data + p * page_bytes`.
struct PlaneView {
  std::byte* data = nullptr;
  int64_t page_bytes = 0;
};

// Entries of a page table that lie wholly before a window or beyond a row's length are stale, and
// unwritten parts of pages hold any bits at all, NaN included. Neither may reach the output.
struct AttentionArguments {
  const Batch& batch;
  int group = 0;  // whose page tables to use
  PlaneView keys;
  PlaneView values;
  Tensor angles;      // from RotaryOp; unused if nothing rotates
  Tensor qkv;         // [tokens, qkv_size] query heads, key heads, value heads; may be overwritten
  Tensor output;      // [tokens, query_heads * head_size]
  Tensor log_totals;  // float32 [tokens, query_heads] of the softmaxes; only with a stripe
};

class AttentionOp : public Op {
 public:
  // The key and value planes of one layer. Heads are outermost inside a page.
  virtual std::vector<Plane> planes() const = 0;

  // Normalizes and rotates queries and keys, caches keys and values, then attends.
  virtual void run(const AttentionArguments& arguments) const = 0;
};

}  // namespace sapwood
