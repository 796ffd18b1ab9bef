// How the flash-attention kernels find a block's queries, bring them in and store their outputs.
//
// A row's queries for one key head are numbered token by token and, within a token, head by head.
// So a tile is full even when a row is short, and one read of the cache serves the whole group.
#pragma once

#include "backend/cuda/kernels/heads.cuh"

namespace sapwood::cuda {

// Each row is given one tile more than it may need, which lets a block find its row by a search,
// with no plan.
constexpr int query_tile_count(const AttentionProblem& problem, int tile_queries) {
  const BatchShape& shape = problem.batch.shape;
  const int queries = (shape.tokens - shape.single_rows) * problem.group_size();
  return problem.spec.kv_heads * (queries / tile_queries + shape.rows - shape.single_rows);
}

// The places of keys for which each query of a tile keeps one rotation: all that it sees, or those
// of a dual chunk.
struct KeySpan {
  int first;
  int last;
};

struct QueryTile {
  struct Query {
    int token;  // row of activations
    int head;   // -1 beyond the tile's end
    int position;
  };

  BatchRow row;
  int kv_head;
  int group_size;
  int skipped_tokens;  // of the row
  int skipped_heads;   // of the tile's first token
  int count = 0;       // not positive for a spare tile
  // A piece of a shared prefix sees only some keys. Its row is one of partial results, and its
  // queries come from the rows of `members`.
  KeySpan keys{0, INT32_MAX};
  const int32_t* members = nullptr;

  // Later queries see more keys, so their tiles have the lower numbers and go first.
  __device__ QueryTile(const AttentionProblem& problem, int tile_queries, int number)
      : kv_head(number % problem.spec.kv_heads), group_size(problem.group_size()) {
    const Batch& batch = problem.batch;
    const int singles = batch.shape.single_rows;
    const int tile = (query_tile_count(problem, tile_queries) - 1 - number) / problem.spec.kv_heads;
    const auto first_tile_of = [&](int index) {
      return (batch.rows[index].first_token - singles) * group_size / tile_queries + index -
             singles;
    };
    int found = singles;
    for (int last = batch.shape.rows - 1; found < last;) {
      if (const int middle = (found + last + 1) / 2; first_tile_of(middle) <= tile) {
        found = middle;
      } else {
        last = middle - 1;
      }
    }
    row = batch.rows[found];
    if (row.start == BatchRow::kContinues) {
      row.start = batch.positions[row.first_token];
    }
    const int first = (tile - first_tile_of(found)) * tile_queries;
    skipped_tokens = first / group_size;
    skipped_heads = first % group_size;
    count = min(tile_queries, row.token_count * group_size - first);
  }

  QueryTile() = default;

  // Tile `number` of a row that feeds one token. Each key head has tiles of its own.
  __device__ static QueryTile of_single_row(const AttentionProblem& problem, int tile_queries,
                                            int row, int number) {
    const int head_tiles = ceil_div(problem.group_size(), tile_queries);
    QueryTile tile;
    tile.row = {problem.batch.token_slots[row], row, 1, problem.batch.positions[row]};
    tile.kv_head = number / head_tiles;
    tile.group_size = problem.group_size();
    tile.skipped_tokens = 0;
    tile.skipped_heads = number % head_tiles * tile_queries;
    tile.count = min(tile_queries, tile.group_size - tile.skipped_heads);
    return tile;
  }

  __device__ static QueryTile of_prefix(const AttentionProblem& problem, const PrefixPlan& plan,
                                        int number) {
    const PrefixTile piece = plan.tiles[number / problem.spec.kv_heads];
    QueryTile tile;
    tile.row = {piece.slot, piece.first_partial, piece.members, piece.end_key};
    tile.kv_head = number % problem.spec.kv_heads;
    tile.group_size = problem.group_size();
    tile.skipped_tokens = tile.skipped_heads = 0;
    tile.count = piece.members * tile.group_size;
    tile.keys = {piece.first_key, piece.end_key - 1};
    tile.members = plan.members + piece.first_member;
    return tile;
  }

  // Its row in `qkv`.
  __device__ int source_of(const Query& query) const {
    return members != nullptr ? members[query.token - row.first_token] : query.token;
  }

  __device__ Query query(int index) const {
    const int number = skipped_heads + min(index, count - 1);
    const int tokens = divide_small(number, group_size);
    const int head = (kv_head - tokens) * group_size + number;
    const int offset = skipped_tokens + tokens;
    return {row.first_token + offset, index < count ? head : -1, row.start + offset};
  }

  // A stripe may have none.
  template <class Work>
  __device__ void for_each_span(const AttentionProblem& problem, Work work) const {
    const int last = min(keys.last, last_place(problem, last_position()));
#pragma unroll 1
    for (int first = max(keys.first, first_place(problem, first_position())); first <= last;) {
      const KeySpan span{first, min(last, problem.spec.chunks.span_end(first) - 1)};
      work(span);
      first = span.last + 1;
    }
  }

  // Asks L2 for the tile's queries, a lane for each line.
  __device__ void hint(const AttentionProblem& problem) const {
    const int lines = problem.spec.head_size / 64;
    for (int index = lane_index(); index < count * lines; index += kWarpSize) {
      const Query wanted = query(index / lines);
      const Bf16* head = static_cast<const Bf16*>(problem.qkv.data) +
                         wanted.token * problem.qkv.stride + wanted.head * problem.spec.head_size;
      asm volatile("prefetch.global.L2 [%0];" ::"l"(head + index % lines * 64));
    }
  }

  __device__ int first_position() const { return query(0).position; }
  __device__ int last_position() const { return query(count - 1).position; }
};

// Moves a warp's 16 queries in, normalized and rotated, and its outputs out. `place(index,
// dimension)` is their vector in shared memory. Places beyond the tile's end may hold anything.
template <int kHeadSize, class Place>
__device__ void load_queries(const AttentionProblem& problem, const QueryTile& tile, KeySpan span,
                             int first_query, Place place) {
  constexpr int kLanes = kHeadSize / 8;
  constexpr int kStep = kWarpSize / kLanes;
  constexpr int kInFlight = 4;
  const int dimension = lane_index() % kLanes * 8;
  hint_head_norms(problem.spec);
#pragma unroll 1
  for (int done = 0; done < min(16, tile.count - first_query); done += kInFlight * kStep) {
    const int first = done + lane_index() / kLanes;
    RawHead<kHeadSize> heads[kInFlight];
#pragma unroll
    for (int turn = 0; turn < kInFlight; ++turn) {
      const QueryTile::Query query = tile.query(first_query + first + turn * kStep);
      heads[turn] = {problem, tile.source_of(query), query.head, dimension,
                     problem.spec.chunks.rotation(query.position, span.first)};
    }
#pragma unroll
    for (int turn = 0; turn < kInFlight; ++turn) {
      place(first + turn * kStep, dimension) = heads[turn].finish(problem.spec);
    }
  }
}

// As `load_queries`, for heads of kHeadSize that rotate whole. All loads are in flight at once.
template <int kHeadSize, class Place>
__device__ void load_whole_queries(const AttentionProblem& problem, const QueryTile& tile,
                                   KeySpan span, int first_query, Place place) {
  constexpr int kLanes = kHeadSize / 16;
  constexpr int kStep = kWarpSize / kLanes;
  const int dimension = lane_index() % kLanes * 8;
  const QueryTile::Query query = tile.query(min(first_query + lane_index(), tile.count - 1));
  const int rotation = problem.spec.chunks.rotation(query.position, span.first);
  hint_head_norms(problem.spec);
  RawQueryHalves<kHeadSize> heads[16 / kStep];
#pragma unroll
  for (int turn = 0; turn < 16 / kStep; ++turn) {
    const auto own = [&](int value) {
      return __shfl_sync(kAllLanes, value, turn * kStep + lane_index() / kLanes);
    };
    heads[turn] = {problem, own(query.token), own(query.head), dimension, own(rotation)};
  }
#pragma unroll
  for (int turn = 0; turn < 16 / kStep; ++turn) {
    const int index = turn * kStep + lane_index() / kLanes;
    heads[turn].finish(problem.spec, dimension, place(index, dimension),
                       place(index, kHeadSize / 2 + dimension));
  }
}

template <int kHeadSize, class Place>
__device__ void store_outputs(const AttentionProblem& problem, const QueryTile& tile,
                              int first_query, Place place) {
  constexpr int kLanes = kHeadSize / 8;
  const int dimension = lane_index() % kLanes * 8;
  const QueryTile::Query query = tile.query(first_query + lane_index());
#pragma unroll 4
  for (int first = 0; first < min(16, tile.count - first_query); first += kWarpSize / kLanes) {
    const int index = first + lane_index() / kLanes;
    const int token = __shfl_sync(kAllLanes, query.token, index);
    const int head = __shfl_sync(kAllLanes, query.head, index);
    if (head >= 0 && dimension < problem.spec.head_size) {
      store_output(problem, token, head, dimension, place(index, dimension));
    }
  }
}

}  // namespace sapwood::cuda
