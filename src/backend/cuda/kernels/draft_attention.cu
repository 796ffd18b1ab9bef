// Attention for rows of a few drafts, chains or trees, with head norms, rotation and the cache
// write fused in. Bound by reading the cache, as decoding is.
//
// Work: a row's queries for one key head are numbered token by token and then head by head. A block
// takes 8 of them over one split of the trunk: the positions that earlier passes have cached.
// Blocks of other queries read the same tiles at the same time, and so find them in L2.
//
// Memory: as in decode_attention.cu. The block of the last split first caches the drafts that its
// queries may see, and reads them back as further tiles.
#include "backend/cuda/kernels/warp_attention.cuh"
#include "ops/tree_mask.h"

namespace sapwood::cuda {
namespace {

constexpr int kLeastSplitTiles = 24;
constexpr int kMaxSplits = 32;

struct Share {
  BatchRow row;
  int kv_head;
  int first_query;
  int queries;
  int begin;      // of the trunk's places that any of the queries sees
  int trunk_end;  // where the places of the drafts begin
  int splits;
  int first_tile;
  int end_tile;

  __device__ explicit Share(const AttentionProblem& problem) : row(problem.batch.rows[blockIdx.z]) {
    const int head_blocks = gridDim.x / problem.spec.kv_heads;
    kv_head = blockIdx.x / head_blocks;
    first_query = blockIdx.x % head_blocks * kBlockHeads;
    queries = min(kBlockHeads, row.token_count * problem.group_size() - first_query);
    const TreeMask mask = TreeMask::of(problem.batch, token_of(problem, lane_index()));
    begin = problem.places.before(
        __reduce_min_sync(kAllLanes, min(row.start, mask.first_visible(problem.spec.window))));
    trunk_end = problem.places.before(row.start);
    const int base = begin / kTileTokens;
    const int tiles = ceil_div(trunk_end, kTileTokens) - base;
    splits = max(1, min(static_cast<int>(gridDim.y), ceil_div(tiles, kLeastSplitTiles)));
    first_tile = base + tiles * static_cast<int>(blockIdx.y) / splits;
    end_tile = base + tiles * static_cast<int>(blockIdx.y + 1) / splits;
  }

  __device__ bool has_drafts() const { return blockIdx.y == splits - 1; }

  // Both take the block's own numbers of queries. Those beyond its end repeat the last.
  __device__ int token_of(const AttentionProblem& problem, int query) const {
    return row.first_token + (first_query + min(query, queries - 1)) / problem.group_size();
  }
  __device__ int head_of(const AttentionProblem& problem, int query) const {
    const int group_size = problem.group_size();
    return kv_head * group_size + (first_query + min(query, queries - 1)) % group_size;
  }

  __device__ int seen_drafts(const AttentionProblem& problem) const {
    return has_drafts() ? token_of(problem, queries - 1) - row.first_token + 1 : 0;
  }

  // Lane i learns the cache row of place `first` + i % 16, or -1 if that is not to be read.
  __device__ int tile_rows(const AttentionProblem& problem, int first, int end) const {
    const int place = first + lane_index() % kTileTokens;
    return place >= begin && place < end ? cache_row(problem, row.slot, kv_head, place) : -1;
  }
  __device__ int trunk_rows(const AttentionProblem& problem, int tile) const {
    return tile_rows(problem, tile * kTileTokens, min(trunk_end, end_tile * kTileTokens));
  }
};

// What the lane's two queries see.
struct LaneMasks {
  __device__ LaneMasks(const AttentionProblem& problem, const Share& share) {
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      masks[own] = TreeMask::of(problem.batch, share.token_of(problem, lane_index() % 4 * 2 + own));
      firsts[own] = masks[own].first_visible(problem.spec.window);
    }
  }

  __device__ auto from(const Places& places, int first) const {
    return [this, &places, first](int own, int offset) {
      const int position = places.position_of(first + offset);
      return position >= firsts[own] && masks[own].sees(position);
    };
  }

  TreeMask masks[2];
  int firsts[2];
};

// The scores of the tile at `first` with dual chunks, where each pair of a query and a key calls
// for one of the sets of queries. Most tiles need only one.
template <int kHeadSize, class Cached>
__device__ void multiply_by_chunk(const AttentionProblem& problem, const LaneMasks& lane, int first,
                                  int query, const WarpAttention<kHeadSize, Cached>& attention,
                                  Shared<kHeadSize>& shared, float (&scores)[4]) {
  int sets[4];
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    const TreeMask& mask = lane.masks[index % 2];
    const int key = min(first + lane_index() / 4 + index / 2 * 8, mask.position);
    sets[index] = problem.spec.chunks.rotation(mask.depth(), mask.number_of(key)) - 1;
  }
#pragma unroll 1
  for (int set = 0; set < DualChunk::kQueryRotations; ++set) {
    if (__any_sync(kAllLanes,
                   sets[0] == set || sets[1] == set || sets[2] == set || sets[3] == set)) {
      float products[4] = {};
      attention.multiply_keys(problem.codec, shared.query(set, query), products);
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        scores[index] = sets[index] == set ? products[index] : scores[index];
      }
    }
  }
}

// Brings one set of the block's queries to shared memory. With the first, it caches the keys and
// values of its drafts.
template <class Cached, int kHeadSize>
__device__ void prepare_heads(const AttentionProblem& problem, const Share& share, int set,
                              Shared<kHeadSize>& shared) {
  constexpr int kLanes = kHeadSize / 8;
  const AttentionSpec& spec = problem.spec;
  const int dimension = threadIdx.x % kLanes * 8;
  const int vectors = share.queries + (set == 0 ? 2 * share.seen_drafts(problem) : 0);
  for (int first = warp_index() * kWarpSize; first < vectors * kLanes; first += blockDim.x) {
    const int index = min((first + lane_index()) / kLanes, vectors - 1);
    const bool is_query = index < share.queries;
    const int draft = is_query ? 0 : (index - share.queries) / 2;
    const bool is_value = !is_query && (index - share.queries) % 2 == 1;
    const int token = is_query ? share.token_of(problem, index) : share.row.first_token + draft;
    const int head = is_query ? share.head_of(problem, index)
                              : spec.query_heads + (is_value ? spec.kv_heads : 0) + share.kv_head;
    const int position = share.row.start + draft;
    const int row =
        cache_row(problem, share.row.slot, share.kv_head, position >> problem.places.shift);
    const int rotation = is_query && spec.chunks ? 1 + set : DualChunk::kKeyRotation;
    const uint4 vector = RawHead<kHeadSize>(problem, token, head, dimension, rotation).finish(spec);
    if (is_query) {
      shared.query(set, index)[dimension / 8] = Operands<Cached>::query(vector);
    } else if (dimension < spec.head_size && problem.places.holds(position)) {
      cached_vectors<Cached>(problem, is_value ? problem.values : problem.keys,
                             row)[dimension / 8] = encode<Cached>(problem.codec, is_value, vector);
    }
  }
}

// Of a query of one of the row's splits, in the workspace.
__device__ int place_of(int split, int query) {
  return ((blockIdx.z * gridDim.x + blockIdx.x) * gridDim.y + split) * kBlockHeads + query;
}

__device__ void store_query(const AttentionProblem& problem, const Share& share, int query,
                            int dimension, const Merged& merged) {
  merged.store(problem, share.token_of(problem, query), share.head_of(problem, query), dimension);
}

// Merges the warps and the sink, into the output or else into this split's workspace.
template <int kHeadSize>
__device__ void merge_warps(const AttentionProblem& problem, const Share& share,
                            const DecodeWorkspace& workspace, Shared<kHeadSize>& shared) {
  const AttentionSpec& spec = problem.spec;
  const int vectors = spec.head_size / 8;
  for (int index = threadIdx.x; index < share.queries * vectors; index += blockDim.x) {
    const int query = index / vectors;
    const int dimension = index % vectors * 8;
    Merged merged;
    if (spec.sinks != nullptr && share.has_drafts()) {
      merged.add({}, spec.sinks[share.head_of(problem, query)] * kLog2E, 1);
    }
    merged.add_warps(spec, shared, query, share.queries, dimension);
    merged.output = merged.output * spec.value_scale;
    if (share.splits == 1) {
      store_query(problem, share, query, dimension, merged);
    } else {
      merged.store_part(spec, workspace, place_of(blockIdx.y, query), dimension);
    }
  }
}

__device__ void merge_splits(const AttentionProblem& problem, const Share& share,
                             const DecodeWorkspace& workspace) {
  const int head_size = problem.spec.head_size;
  for (int index = threadIdx.x; index < share.queries * head_size / 8; index += blockDim.x) {
    const int query = 8 * index / head_size;
    const int dimension = 8 * index % head_size;
    store_query(problem, share, query, dimension,
                Merged::of_parts(problem.spec, workspace, place_of(0, query), kBlockHeads,
                                 share.splits, dimension));
  }
}

template <int kHeadSize, class Cached>
__global__ void __maxnreg__(kHeadSize <= 128 ? 168 : 255)
    draft_attention_kernel(const __grid_constant__ AttentionProblem problem,
                           DecodeWorkspace workspace) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<kHeadSize>*>(memory);
  release_successor();
  const Share share(problem);
  if (blockIdx.y >= share.splits) {
    return;
  }
  const LaneMasks masks(problem, share);
  const int warps = blockDim.x / kWarpSize;
  // A warp takes its tiles of the trunk, and then of the drafts, numbered on from there.
  const int drafts_end = problem.places.before(share.row.start + share.seen_drafts(problem));
  const int end_tile = share.end_tile + ceil_div(drafts_end - share.trunk_end, kTileTokens);
  const auto first_of = [&](int tile) {
    return tile < share.end_tile ? tile * kTileTokens
                                 : share.trunk_end + (tile - share.end_tile) * kTileTokens;
  };
  const auto rows_of = [&](int tile) {
    return tile < share.end_tile ? share.trunk_rows(problem, tile)
                                 : share.tile_rows(problem, first_of(tile), drafts_end);
  };
  const int tile = share.first_tile + warp_index();
  const int rows = rows_of(tile);
  const int next_rows = rows_of(tile + warps);
  WarpAttention<kHeadSize, Cached> attention;
  const bool starts_in_trunk = tile < share.end_tile;
  if (starts_in_trunk) {
    attention.load_keys(problem, rows);
    attention.load_values(problem, rows);
  }
  hint_head_norms(problem.spec);
  hint_tile<Cached>(problem, tile + warps < share.end_tile ? next_rows : -1);

  await_inputs();
#pragma unroll 1
  for (int set = 0; set < query_sets(problem.spec); ++set) {
    prepare_heads<Cached>(problem, share, set, shared);
  }
  __syncthreads();
  if (!starts_in_trunk) {
    attention.load_keys(problem, rows);
    attention.load_values(problem, rows);
  }
  const int query = min(lane_index() / 4, share.queries - 1);
  const auto multiply = [&](int own, float(&scores)[4]) {
    if (problem.spec.chunks) {
      multiply_by_chunk(problem, masks, first_of(own), query, attention, shared, scores);
    } else {
      attention.multiply_keys(problem.codec, shared.query(0, query), scores);
    }
  };
  attention.sweep(problem, tile, end_tile, rows, next_rows, rows_of, multiply,
                  [&](int own) { return masks.from(problem.places, first_of(own)); });
  attention.publish(problem.spec, shared, share.queries);
  __syncthreads();
  merge_warps(problem, share, workspace, shared);
  if (share.splits > 1 &&
      is_last_to_arrive(workspace.arrivals + blockIdx.z * gridDim.x + blockIdx.x, share.splits)) {
    merge_splits(problem, share, workspace);
  }
}

}  // namespace

int draft_workspace_places(const Queue& queue) {
  return 2 * queue.multiprocessors * kBlockHeads;
}

// With many queries to a key head, and rows enough to fill the GPU, flash attention reads less.
bool draft_attention_takes(const Queue& queue, const AttentionProblem& problem) {
  const BatchShape& shape = problem.batch.shape;
  const bool is_narrow = shape.longest_row * problem.group_size() <= 2 * kBlockHeads;
  const bool is_few = shape.rows * problem.spec.kv_heads < queue.multiprocessors;
  return shape.tentative && (problem.batch.skipped != nullptr || is_narrow || is_few);
}

void attend_drafts(const Queue& queue, const AttentionProblem& problem,
                   const DecodeWorkspace& workspace) {
  const BatchShape& shape = problem.batch.shape;
  const int row_blocks =
      problem.spec.kv_heads * ceil_div(shape.longest_row * problem.group_size(), kBlockHeads);
  const int blocks = shape.rows * row_blocks;
  const int splits =
      std::clamp(draft_workspace_places(queue) / kBlockHeads / blocks, 1, kMaxSplits);
  const bool is_small = blocks < queue.multiprocessors;
  const int warps = is_small ? kMaxWarps : 4;
  with_cache_format(problem, [&](auto head_size, auto cached) {
    const Grid grid{.blocks = dim3(row_blocks, splits, shape.rows),
                    .threads = warps * kWarpSize,
                    .shared_bytes = Shared<head_size>::bytes(problem.spec, warps * kBlockHeads),
                    .shares_multiprocessor = is_small};
    launch(queue, draft_attention_kernel<head_size, decltype(cached)>, grid, problem, workspace);
  });
}

}  // namespace sapwood::cuda
