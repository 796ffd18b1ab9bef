// Attention over a paged cache whose pages are [kv_heads, page_tokens, head_size].
#pragma once

#include "backend/cuda/kernels/queue.h"
#include "backend/cuda/kernels/rounded_rows.h"
#include "backend/cuda/kernels/shared_prefixes.h"
#include "backend/cuda/kernels/step.h"
#include "backend/cuda/kernels/stripes.h"
#include "format/cache_code.h"
#include "ops/attention.h"

namespace sapwood::cuda {

inline constexpr int kMaxHeadSize = 256;
inline constexpr int kDecodeTileTokens = 16;
inline constexpr int kHopperTileKeys = 128;

// The constants of an 8-bit cache, worked out on the host so that they take no registers.
struct CacheCodec {
  CacheCodec() = default;
  CacheCodec(CacheCode given, const AttentionSpec& spec)
      : code(given),
        factors{1 / spec.key_scale, 1 / spec.value_scale},
        raise(1U << (7 - mantissa_bits(given))),
        mask((0x8000 | 0x7f * raise) * 0x10001),
        rebias(((127 + bias_shortfall(given)) << 7) * 0x10001) {}

  CacheCode code = CacheCode::kNone;
  float factors[2] = {};  // of keys and of values, before they are rounded
  // Two codes become two bfloat16 by being moved up, masked, and multiplied by a power of two.
  uint32_t raise = 0;
  uint32_t mask = 0;
  uint32_t rebias = 0;
};

struct AttentionProblem {
  AttentionSpec spec;  // its `scale` includes that of the keys
  Batch batch;
  int group = 0;
  int page_shift = 0;  // log2 of the places in a page
  void* keys = nullptr;
  void* values = nullptr;
  Tensor angles;
  Tensor qkv;
  Tensor output;
  CacheCodec codec;
  RoundedRows rounded;  // unless empty, written in place of `output`
  Places places;        // of the spec's stripe
  Tensor log_totals;    // only with a stripe

  constexpr int group_size() const { return spec.query_heads / spec.kv_heads; }
};

// Where the parts of a decoding row meet.
struct DecodeWorkspace {
  const DecodePart* parts = nullptr;
  float* outputs = nullptr;     // [parts, query_heads, head_size]
  float* log_masses = nullptr;  // [parts, query_heads]
  int32_t* arrivals = nullptr;  // [rows, query_heads] zero between launches
  SharedPrefixes prefixes;
};

// How many rows of a shared prefix fill a tile of queries, and the partial results of all tiles.
// Windows, dual chunks and stripes share nothing.
int prefix_tile_rows(const AttentionSpec& spec);
void attend_prefixes(const Queue& queue, AttentionProblem problem, const SharedPrefixes& prefixes);

// The rest of the op for the rows that feed one token. Dual chunks must be whole tiles.
void attend_single_rows(const Queue& queue, const AttentionProblem& problem,
                        const DecodeWorkspace& workspace);

// The whole op for a tentative batch. The workspace needs no parts, and has a row of outputs for
// each place.
int draft_workspace_places(const Queue& queue);
bool draft_attention_takes(const Queue& queue, const AttentionProblem& problem);
void attend_drafts(const Queue& queue, const AttentionProblem& problem,
                   const DecodeWorkspace& workspace);

// For the other rows: first their keys and values enter the cache, then one of two kernels attends.
// Both take keys in tiles that start at fixed positions, so a query's result does not depend on the
// queries beside it.
void cache_long_rows(const Queue& queue, const AttentionProblem& problem);
void attend_long_rows(const Queue& queue, const AttentionProblem& problem);

bool hopper_attention_takes(const Queue& queue, const AttentionSpec& spec, int page_tokens);
void attend_long_rows_hopper(const Queue& queue, const AttentionProblem& problem);

// As `attend_single_rows`, with the bits of `attend_long_rows_hopper`. It takes what that takes,
// but no codes, dual chunks or stripes.
void attend_single_rows_in_order(const Queue& queue, const AttentionProblem& problem);

}  // namespace sapwood::cuda
