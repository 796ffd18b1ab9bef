// The reference ops of latent attention, and the parts of them that cost too little to be worth
// writing again for speed.
#pragma once

#include <memory>
#include <span>

#include "format/scaled_codes.h"
#include "ops/backend.h"
#include "ops/latent.h"
#include "ops/tree_mask.h"

namespace sapwood::ref {

// Rotates the first `rotary_size` values of each head in a token's `heads`.
void rotate_heads(std::span<float> heads, int head_size, int rotary_size, Tensor angles, int token);

// As format/scaled_codes.h describes.
void encode_scaled(std::span<const float> values, std::byte* codes, std::byte* scales);
void decode_scaled(const std::byte* codes, const std::byte* scales, std::span<float> values);

CacheRows cache_rows(const Batch& batch, int group, int token, int page_tokens);

// An indexer's planes on the host, as rows in the cache's type or, for keys, as packed pages. A
// pool's key lies in the page of its last position. Calls for different tokens may run at once.
class IndexCache {
 public:
  IndexCache(const IndexerSpec& spec, const BackendOptions& options)
      : spec_(spec),
        dtype_(options.dtype),
        packed_(options.fp8_cache()),
        page_tokens_(options.page_tokens) {}

  std::vector<Plane> planes() const;

  // Caches the token's key, overwriting the given one, and rotates its queries.
  void add(const IndexerArguments& arguments, int token) const;
  // Once all tokens are added: caches the key of the pool that this one finishes, if any.
  void finish_pool(const IndexerArguments& arguments, int token) const;
  void finish_pools(const IndexPoolArguments& arguments) const;

  // Of a pool of the token's path, as it would be read back if that path were cached in order.
  void read_key(const IndexerArguments& arguments, int token, int pool, std::span<float> key) const;

  // None if the token attends to all positions anyway.
  int scored_pools(const Batch& batch, int token) const {
    const int position = TreeMask::of(batch, token).depth();
    return spec_.sparsity.leaves_out(position) ? spec_.sparsity.finished_pools(position) : 0;
  }

  // Writes the token's selection. `spare` has as much room as `scores`.
  void select(const IndexerArguments& arguments, int token, const float* scores,
              float* spare) const;

 private:
  int64_t key_bytes() const { return int64_t{spec_.head_size} * element_bytes(dtype_); }
  int32_t row_of(const IndexerArguments& arguments, int token, int position) const;
  PackedKeyPage packed_page() const {
    return {ceil_div(page_tokens_, spec_.sparsity.pool_tokens), spec_.head_size};
  }
  int key_number(const IndexerArguments& arguments, int token, int pool) const;
  void pool_key(const IndexerArguments& arguments, int token, TreeMask path, int pool,
                std::span<float> key) const;
  void encode_key(std::span<const float> key, std::byte* plane, int number) const;
  void decode_key(const std::byte* plane, int number, std::span<float> key) const;
  void write_key(const IndexerArguments& arguments, int token, int pool,
                 std::span<const float> key) const;
  std::byte* member_of(const IndexerArguments& arguments, int token, int position) const;

  IndexerSpec spec_;
  DType dtype_;
  bool packed_;
  int page_tokens_;
};

// One linear op for each head.
// Moves the outputs of a weight's stored rows to their places. `spare` is room for one row.
void restore_order(std::span<const int32_t> output_order, Tensor rows, float* spare);

std::unique_ptr<HeadProductOp> make_head_product(Backend& backend, const MatrixSpec& spec,
                                                 const BackendOptions& options);
std::unique_ptr<LatentAttentionOp> make_latent_attention(const LatentAttentionSpec& spec,
                                                         const BackendOptions& options);
std::unique_ptr<IndexerOp> make_indexer(const IndexerSpec& spec, const BackendOptions& options);

}  // namespace sapwood::ref
