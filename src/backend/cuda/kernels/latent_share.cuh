// How both kernels of latent attention divide their work, fetch it, weigh it and store it.
//
// Queries are numbered token * heads + head. A block takes a few adjacent ones over a span of
// entries, which are places of the cache if attention is dense, and else of the token's selection.
#pragma once

#include "backend/cuda/kernels/latent.cuh"
#include "ops/tree_mask.h"

namespace sapwood::cuda {

inline constexpr int kLatentVectors = kLatentSize / 8;
inline constexpr int kRotaryVectors = kLatentRotarySize / 8;
inline constexpr int kNarrowQueries = 16;  // in a block of the kernel for any GPU
inline constexpr int kWideQueries = 64;    // in a block of Hopper's

// One launch: either all rows that feed one token, or all the others.
struct LatentPass {
  LatentProblem problem;
  LatentWorkspace workspace;
  int cuts = 0;  // pieces for each DecodePart; 0 in the pass over the other rows
};

void attend_latents_hopper(const Queue& queue, const LatentPass& pass, dim3 blocks);

// The first block of a row of several tokens, if attention is dense. Rows share no block.
constexpr int first_dense_block(int tokens_before, int rows_before, int heads, int block_queries) {
  return static_cast<int>(int64_t{tokens_before} * heads / block_queries) + rows_before;
}

// Reads only the step's plan, and what select_held_rows has fenced like one.
struct LatentShare {
  int first_query = 0;
  int queries = 0;  // none or fewer: the block has no work
  int begin = 0;
  int end = 0;
  int row_place = -1;  // in the workspace, of a decoding row's first piece
  int piece = 0;
  int pieces = 1;
  CacheRows rows;  // of entries

  __device__ LatentShare(const LatentPass& pass, int block_queries) {
    const LatentProblem& problem = pass.problem;
    const int block = gridDim.x - 1 - blockIdx.x;  // later tokens take longer, and so go first
    if (pass.cuts > 0) {
      take_piece(pass, block_queries);
    } else if (problem.spec.sparsity) {
      const int head_blocks = ceil_div(problem.spec.heads, block_queries);
      take_heads(problem, problem.batch.shape.single_rows + block / head_blocks,
                 block % head_blocks * block_queries, block_queries);
    } else {
      take_run(problem, block, block_queries);
    }
    if (queries > 0) {
      const int token = first_query / problem.spec.heads;
      rows = problem.spec.sparsity ? CacheRows{row_of<int32_t>(problem.selection, token), 0}
                                   : problem.rows_of(token);
    }
  }

  // Where the entries end that the block's query sees.
  __device__ int end_of(const LatentProblem& problem, int query) const {
    const int token = (first_query + min(query, queries - 1)) / problem.spec.heads;
    if (!problem.spec.sparsity) {
      return problem.places.through(problem.batch.positions[token]);
    }
    return problem.selected_counts != nullptr
               ? __ldcg(problem.selected_counts + token)
               : problem.spec.sparsity.attended(TreeMask::of(problem.batch, token).depth());
  }

  __device__ int cache_row(int entry) const { return entry < end ? rows[entry] : -1; }

  // Tells the merge where to look.
  __device__ void report(const LatentPass& pass) const {
    const int heads = pass.problem.spec.heads;
    if (pass.cuts > 0 && piece == 0 && first_query % heads == 0 && threadIdx.x == 0) {
      pass.workspace.pieces[first_query / heads] = {row_place, pieces};
    }
  }

 private:
  __device__ void take_heads(const LatentProblem& problem, int token, int head, int most) {
    first_query = token * problem.spec.heads + head;
    queries = min(most, problem.spec.heads - head);
    end = end_of(problem, 0);
  }

  __device__ void take_piece(const LatentPass& pass, int block_queries) {
    constexpr int kUnit = 64;  // entries, so that pieces are whole tiles
    const DecodePart part = pass.workspace.parts[blockIdx.y];
    if (part.count == 0) {
      return;
    }
    take_heads(pass.problem, part.row, blockIdx.x / pass.cuts * block_queries, block_queries);
    const int units = max(ceil_div(end, kUnit), 1);  // a stripe may have no entry
    row_place = (blockIdx.y - part.index) * pass.cuts;
    piece = part.index * pass.cuts + blockIdx.x % pass.cuts;
    pieces = min(part.count * pass.cuts, units);
    begin = units * piece / pieces * kUnit;
    end = min(end, units * (piece + 1) / pieces * kUnit);
    queries = piece < pieces ? queries : 0;
  }

  __device__ void take_run(const LatentProblem& problem, int block, int block_queries) {
    const Batch& batch = problem.batch;
    const int heads = problem.spec.heads;
    const int singles = batch.shape.single_rows;
    const auto first_block = [&](int row) {
      return first_dense_block(batch.rows[row].first_token - singles, row - singles, heads,
                               block_queries);
    };
    int row = singles;
    for (int beyond = batch.shape.rows; beyond - row > 1;) {
      const int middle = (row + beyond) / 2;
      (first_block(middle) <= block ? row : beyond) = middle;
    }
    const int skipped = (block - first_block(row)) * block_queries;
    first_query = batch.rows[row].first_token * heads + skipped;
    queries = min(block_queries, batch.rows[row].token_count * heads - skipped);
    end = queries > 0 ? end_of(problem, queries - 1) : 0;
  }
};

struct LatentSource {
  const Bf16* latent;
  const Bf16* rotary;
};

__device__ inline LatentSource cached_row(const LatentProblem& problem, int64_t row) {
  const Bf16* latent = static_cast<const Bf16*>(problem.plane) + row * problem.spec.row_size();
  return {latent, latent + kLatentSize};
}

__device__ inline Bf16* query_latent(const LatentProblem& problem, int query) {
  return row_of<Bf16>(problem.latents, query / problem.spec.heads) +
         query % problem.spec.heads * kLatentSize;
}

__device__ inline LatentSource query_row(const LatentProblem& problem, int query) {
  return {query_latent(problem, query),
          row_of<Bf16>(problem.rotary_queries, query / problem.spec.heads) +
              query % problem.spec.heads * kLatentRotarySize};
}

// These two start a warp's copies of `kCount` rows to `place(row, vector)`. Lane i names row i by
// what `source` takes, or by -1 for zeros.
template <int kCount, class Source, class Place>
__device__ inline void copy_rotary_parts(const LatentProblem& problem, int named, Source source,
                                         Place place) {
  if (problem.spec.rotary_size > 0) {
#pragma unroll
    for (int first = 0; first < kCount; first += kWarpSize / kRotaryVectors) {
      const int row = first + lane_index() / kRotaryVectors;
      const int vector = lane_index() % kRotaryVectors;
      const int name = __shfl_sync(kAllLanes, named, row);
      copy_async(place(row, kLatentVectors + vector),
                 source(problem, max(name, 0)).rotary + 8 * vector, name >= 0);
    }
  }
}

template <int kCount, class Source, class Place>
__device__ inline void copy_rows(const LatentProblem& problem, int named, Source source,
                                 Place place) {
#pragma unroll 4
  for (int row = 0; row < kCount; ++row) {
    const int name = __shfl_sync(kAllLanes, named, row);
    const Bf16* latent = source(problem, max(name, 0)).latent;
#pragma unroll
    for (int first = 0; first < kLatentVectors; first += kWarpSize) {
      const int vector = first + lane_index();
      copy_async(place(row, vector), latent + 8 * vector, name >= 0);
    }
  }
  copy_rotary_parts<kCount>(problem, named, source, place);
}

// A warp's `kCount` cache rows on their way to shared memory, where they are always bfloat16. It is
// made before there is room for them, and `store` may leave copies in flight.
template <int kCount, bool kPacked>
class RowFetch {
 public:
  __device__ RowFetch(const LatentProblem&, int named) : named_(named) {}

  template <class Place>
  __device__ void store(const LatentProblem& problem, Place place) const {
    copy_rows<kCount>(problem, named_, cached_row, place);
  }

 private:
  int named_;
};

// Codes wait in registers.
template <int kCount>
class RowFetch<kCount, true> {
 public:
  __device__ RowFetch(const LatentProblem& problem, int named) : named_(named) {
#pragma unroll
    for (int row = 0; row < kCount; ++row) {
      const int name = __shfl_sync(kAllLanes, named, row);
      const uint2* codes = &vector_at<uint2>(problem.packed_row(name)) + lane_index();
      codes_[row][0] = name >= 0 ? codes[0] : uint2{};
      codes_[row][1] = name >= 0 ? codes[kWarpSize] : uint2{};
    }
#pragma unroll
    for (int batch = 0; batch < kCount / 8; ++batch) {
      const int name = __shfl_sync(kAllLanes, named, 8 * batch + lane_index() / 4);
      const std::byte* scales = problem.packed_row(name) + problem.packing().scales_offset();
      scales_[batch] = name >= 0 ? vector_at<float>(scales + lane_index() % 4 * 4) : 0;
    }
  }

  template <class Place>
  __device__ void store(const LatentProblem& problem, Place place) const {
    const auto source = [](const LatentProblem& packed, int row) {
      return LatentSource{
          nullptr, &vector_at<Bf16>(packed.packed_row(row) + packed.packing().rotary_offset())};
    };
    copy_rotary_parts<kCount>(problem, named_, source, place);
#pragma unroll
    for (int index = 0; index < 2 * kCount; ++index) {
      const int row = index / 2;
      const int vector = index % 2 * kWarpSize + lane_index();
      const float scale =
          __shfl_sync(kAllLanes, scales_[row / 8], row % 8 * 4 + 8 * vector / kScaleGroup);
      *place(row, vector) = widen_scaled(codes_[row][index % 2], scale);
    }
  }

 private:
  int named_;
  uint2 codes_[kCount][2];
  float scales_[kCount / 8];  // lane i has scale i % 4 of row i / 4, for each eight rows
};

// The running softmax of a warp's 16 queries. Lane (g, t) keeps queries g and g + 8.
class LatentSoftmax {
 public:
  __device__ LatentSoftmax(const LatentProblem& problem, const LatentShare& share, int first_query)
      : problem_(problem),
        share_(share),
        first_query_(first_query),
        factor_(problem.spec.scale * kLog2E) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      ends_[half] =
          min(share.end, share.end_of(problem, first_query + lane_index() / 4 + 8 * half));
    }
  }

  // Turns the scores of the entries from `start` on into weights, as the left operand of the
  // product with the values. Returns what the outputs so far must be multiplied by.
  template <int kTiles>
  __device__ float2 weigh(float (&scores)[kTiles][4], int start, uint4 (&weights)[kTiles / 2]) {
    if (problem_.batch.skipped != nullptr && !problem_.spec.sparsity) {
      mask_tree(scores, start);
    }
    float decay[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int visible = ends_[half] - start - lane_index() % 4 * 2;
      float top = -INFINITY;
#pragma unroll
      for (int index = 0; index < 2 * kTiles; ++index) {
        float& score = scores[index / 2][2 * half + index % 2];
        score = index / 2 * 8 + index % 2 < visible ? score : -INFINITY;
        top = fmaxf(top, score);
      }
      const float peak = fmaxf(peaks_[half], warp_reduce<1, 4>(top, Max{}) * factor_);
      decay[half] = fast_exp2(peaks_[half] - peak);
      peaks_[half] = peak;
      masses_[half] *= decay[half];
#pragma unroll
      for (int index = 0; index < 2 * kTiles; ++index) {
        float& score = scores[index / 2][2 * half + index % 2];
        score = fast_exp2(score * factor_ - peak);
        masses_[half] += score;
      }
    }
#pragma unroll
    for (int step = 0; step < kTiles / 2; ++step) {
      const auto pair = [&](int tile, int half) {
        return pack_pair(scores[2 * step + tile][2 * half], scores[2 * step + tile][2 * half + 1]);
      };
      weights[step] = {pair(0, 0), pair(0, 1), pair(1, 0), pair(1, 1)};
    }
    return {decay[0], decay[1]};
  }

  struct Totals {
    float inverses[2];
    float logarithms[2];
  };

  __device__ Totals totals() const {
    Totals totals;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float mass = warp_reduce<1, 4>(masses_[half], Sum{});
      totals.inverses[half] = mass > 0 ? __fdividef(1, mass) : 0;
      totals.logarithms[half] = peaks_[half] + __log2f(mass);
    }
    return totals;
  }

 private:
  template <int kTiles>
  __device__ void mask_tree(float (&scores)[kTiles][4], int start) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = min(first_query_ + lane_index() / 4 + 8 * half, share_.queries - 1);
      const TreeMask mask =
          TreeMask::of(problem_.batch, (share_.first_query + query) / problem_.spec.heads);
#pragma unroll
      for (int index = 0; index < 2 * kTiles; ++index) {
        float& score = scores[index / 2][2 * half + index % 2];
        const int place = start + index / 2 * 8 + lane_index() % 4 * 2 + index % 2;
        score = mask.sees(problem_.places.position_of(place)) ? score : -INFINITY;
      }
    }
  }

  const LatentProblem& problem_;
  const LatentShare& share_;
  int first_query_;
  float factor_;
  int ends_[2];
  float peaks_[2] = {kNoScore, kNoScore};
  float masses_[2] = {};
};

// A warp's sums for 16 queries and 128 dimensions.
using LatentOutputs = float[16][4];

__device__ inline void rescale(LatentOutputs& outputs, float2 decay) {
#pragma unroll
  for (int index = 0; index < 64; ++index) {
    outputs[index / 4][index % 4] *= index % 4 < 2 ? decay.x : decay.y;
  }
}

// Over the queries, or into the workspace if the row has several pieces.
__device__ inline void store_latents(const LatentPass& pass, const LatentShare& share,
                                     int first_query, int first_column,
                                     const LatentOutputs& outputs,
                                     const LatentSoftmax::Totals& totals) {
  const int heads = pass.problem.spec.heads;
  const int column = first_column + lane_index() % 4 * 2;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int own = first_query + lane_index() / 4 + 8 * half;
    if (own >= share.queries) {
      continue;
    }
    const int query = share.first_query + own;
    const auto pair = [&](int tile) {
      return float2{outputs[tile][2 * half] * totals.inverses[half],
                    outputs[tile][2 * half + 1] * totals.inverses[half]};
    };
    if (share.pieces == 1) {
      Bf16* target = query_latent(pass.problem, query) + column;
#pragma unroll
      for (int tile = 0; tile < 16; ++tile) {
        vector_at<uint32_t>(target + 8 * tile) = pack_pair(pair(tile).x, pair(tile).y);
      }
      if (column == 0) {
        store_log_total(pass.problem.log_totals, query / heads, query % heads,
                        totals.logarithms[half]);
      }
      continue;
    }
    const int64_t place = int64_t{share.row_place + share.piece} * heads + query % heads;
#pragma unroll
    for (int tile = 0; tile < 16; ++tile) {
      vector_at<float2>(pass.workspace.outputs + place * kLatentSize + column + 8 * tile) =
          pair(tile);
    }
    if (column == 0) {
      pass.workspace.log_masses[place] = totals.logarithms[half];
    }
  }
}

}  // namespace sapwood::cuda
