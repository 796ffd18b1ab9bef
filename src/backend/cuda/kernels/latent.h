// Kernels for latent attention and its indexer; ops/latent.h says what they compute. Planes are
// bfloat16 rows, or packed as in format/scaled_codes.h, and numbered as CacheRows numbers them.
#pragma once

#include "backend/cuda/kernels/queue.h"
#include "backend/cuda/kernels/step.h"
#include "backend/cuda/kernels/stripes.h"
#include "format/scaled_codes.h"
#include "ops/latent.h"

namespace sapwood::cuda {

// The sizes that every published model has. A model may also rotate nothing.
inline constexpr int kLatentSize = 512;
inline constexpr int kLatentRotarySize = 64;
inline constexpr int kIndexHeadSize = 128;
inline constexpr int kMaxIndexHeads = 64;
inline constexpr int kMaxHeadProductInputs = 512;

// `weights` is [heads * outputs, inputs]. Inputs are a multiple of 8, and outputs of 16.
void head_product(const Queue& queue, Tensor weights, int heads, Tensor input, Tensor output);

struct PagedBatch {
  Batch batch;
  int group = 0;
  int page_shift = 0;  // log2 of the rows in a page
  bool packed = false;

  constexpr CacheRows rows_of(int token) const {
    return {batch.state.page_table(group, batch.token_slots[token]), page_shift};
  }
};

struct LatentProblem : PagedBatch {
  LatentAttentionSpec spec;
  Places places;  // of the spec's stripe
  void* plane = nullptr;
  Tensor rotary_queries;
  Tensor selection;
  Tensor latents;
  // Only with a stripe, whose selection has just the rows that it holds.
  Tensor log_totals;
  const int32_t* selected_counts = nullptr;  // [tokens]

  constexpr PackedLatentRow packing() const { return {kLatentSize, spec.rotary_size}; }
  constexpr std::byte* packed_row(int64_t row) const {
    return static_cast<std::byte*>(plane) + row * packing().bytes();
  }
};

void cache_latents(const Queue& queue, const LatentProblem& problem, Tensor rows, Tensor angles);

// Writes to `held` where the stripe keeps those of each token's selected rows that it holds, in
// their order, and to `counts` how many they are.
void select_held_rows(const Queue& queue, const LatentProblem& problem, Tensor held,
                      int32_t* counts);

// The pieces that a decoding row was cut into, as places in the workspace.
struct LatentPieces {
  int32_t first = 0;
  int32_t count = 0;
};

struct LatentWorkspace {
  const DecodePart* parts = nullptr;
  LatentPieces* pieces = nullptr;  // [rows]
  float* outputs = nullptr;        // [places, heads, kLatentSize]
  float* log_masses = nullptr;     // [places, heads]
};

int latent_workspace_places(const Queue& queue, int heads, int max_rows);
// For dense attention, the first gives a token the same bits in any batch: it has one kernel for
// all rows, and never divides a row's cache.
void attend_latents_in_order(const Queue& queue, const LatentProblem& problem,
                             const LatentWorkspace& workspace);
void attend_latents(const Queue& queue, const LatentProblem& problem,
                    const LatentWorkspace& workspace);

struct IndexProblem : PagedBatch {
  IndexerSpec spec;
  int pool_shift = 0;  // log2 of the tokens in a pool
  std::byte* key_plane = nullptr;
  void* member_plane = nullptr;
  Tensor angles;
  Tensor keys;
  Tensor gates;
  Tensor weights;
  Tensor queries;
  Tensor selection;

  // A pool's key lies in the page of its last position.
  constexpr int key_number(CacheRows rows, int pool) const {
    return rows[(pool + 1) * spec.sparsity.pool_tokens - 1] >> std::min(pool_shift, page_shift);
  }
  constexpr PackedKeyPage packing() const {
    return {1 << std::max(page_shift - pool_shift, 0), kIndexHeadSize};
  }
};

void cache_index_keys(const Queue& queue, const IndexProblem& problem);
// From the cached members, for the pools that the batch's tokens finish.
void pool_index_keys(const Queue& queue, const IndexProblem& problem);

// For the tokens of trees: scores again the pools that a token's path has elsewhere than a
// sequence would. The arguments are as below.
void score_moved_pools(const Queue& queue, const IndexProblem& problem, int first_token,
                       Tensor scores);

// For `scores.rows` tokens from `first_token` on. `scores` is float32 scratch memory, with a column
// for each pool of the longest sequence, rounded up to a multiple of 16.
void select_positions(const Queue& queue, const IndexProblem& problem, int first_token,
                      Tensor scores);

}  // namespace sapwood::cuda
