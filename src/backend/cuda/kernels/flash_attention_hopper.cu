// Flash attention on Hopper, for rows that feed several tokens. Bound by the tensor cores, so the
// aim is to hide the softmax behind them.
//
// Work: a persistent block takes one QueryTile after another, each of 128 queries, 64 for each of
// two warpgroups, through tiles of 128 keys. A warpgroup issues one tile's scores together with the
// previous tile's outputs, and works on the softmax while those and the other warpgroup's products
// run. Tiles of at most 64 queries go to the two in turn, so that one's loads and stores hide
// behind the other's products.
//
// Memory: one more warp feeds rings of keys and values through the copy engine, a lane for each
// page and panel. It runs ahead into the next QueryTile, and hints its queries into L2. What an
// 8-bit cache holds of earlier steps is fetched by all four warps of that warpgroup instead, which
// widen it on its way to the rings.
#include "backend/cuda/kernels/cache_codec.cuh"
#include "backend/cuda/kernels/hopper.cuh"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/online_softmax.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kThreads = 3 * kWarpgroupSize;
constexpr int kTileQueries = 128;
constexpr int kTileKeys = kHopperTileKeys;
constexpr int kMostRounds = 128;   // of a block
constexpr int kMinPageTokens = 8;  // a box must be whole groups of the swizzle

template <int kHeadSize>
struct Shared {
  static constexpr int kPanels = kHeadSize / kPanelColumns;
  using Tile = Panel<kTileKeys>[kPanels];

  Panel<kTileQueries> queries[kPanels];
  Ring<Tile, 2> keys;
  Ring<Tile, 2> values;
  QueryTile tiles[kMostRounds];
};

// A tile each of keys and values, as codes, after `Shared`. A thread reads only what it has copied.
template <int kHeadSize>
using StagedCodes = uint4[2][kHeadSize / 16][kWarpgroupSize];

constexpr int box_tokens(int page_shift) {
  return std::min(int{kTileKeys}, 1 << page_shift);
}

#ifdef SAPWOOD_HOPPER

// The tiles that hold a span.
struct KeyRange : KeySpan {
  int first_use;  // of the rings

  __device__ int tiles() const { return last / kTileKeys - first / kTileKeys + 1; }
  __device__ int tile_start(int tile) const { return (first / kTileKeys + tile) * kTileKeys; }
};

// Where the copy engine finds a head's keys and values, in boxes of so many tokens.
struct Source {
  const CUtensorMap* maps[2];
  int columns[2];
  int box_tokens;
};

// A warp copies the range's tiles from `first_tile` on. `row_of(position)` is a row of the maps.
template <int kHeadSize, class RowOf>
__device__ void copy_tiles(const Source& source, KeyRange range, int first_tile, RowOf row_of,
                           Shared<kHeadSize>& shared) {
  const int panel = lane_index() % shared.kPanels;
  const int offset = lane_index() / shared.kPanels * source.box_tokens;
  const auto copy = [&](int plane, int use, int row) {
    auto& ring = plane == 0 ? shared.keys : shared.values;
    use += range.first_use;
    auto& target = ring.await_empty(use);
    if (lane_index() == 0) {
      ring.fill_of(use).arrive_expecting(sizeof(target));
    }
    __syncwarp();
    if (offset < kTileKeys) {
      copy_box(target[panel].vectors[offset], *source.maps[plane], row,
               source.columns[plane] + panel * kPanelColumns, ring.fill_of(use));
    }
  };
  int row = row_of(range.tile_start(first_tile) + offset);
  copy(0, first_tile, row);
  for (int use = first_tile; use < range.tiles(); ++use) {
    const int next_row = row_of(range.tile_start(use + 1) + offset);
    if (use + 1 < range.tiles()) {
      copy(0, use + 1, next_row);
    }
    copy(1, use, row);
    row = next_row;
  }
}

// Pages outside the range may be stale, so the nearest one inside stands in for them, to be masked.
template <int kHeadSize>
__device__ void produce(const AttentionProblem& problem, const QueryTile& tile, KeyRange range,
                        const CUtensorMap& key_map, const CUtensorMap& value_map,
                        Shared<kHeadSize>& shared) {
  const int box = box_tokens(problem.page_shift);
  const auto row_of = [&](int position) {
    position = min(max(position, range.first), range.last);
    return cache_row(problem, tile.row.slot, tile.kv_head, position & -box);
  };
  copy_tiles({{&key_map, &value_map}, {}, box}, range, 0, row_of, shared);
}

// Each warp takes 32 positions of a tile, and each thread 16 dimensions at a time. Zeros stand in
// for positions outside the range.
template <int kHeadSize>
__device__ void widen_tiles(const AttentionProblem& problem, const QueryTile& tile, KeyRange range,
                            int tiles, Shared<kHeadSize>& shared) {
  constexpr int kLanes = kHeadSize / 16;
  auto& staged = *reinterpret_cast<StagedCodes<kHeadSize>*>(&shared + 1);
  const int dimension = lane_index() % kLanes * 16;
  const auto key_of = [](int pass) { return pass * kWarpSize / kLanes + lane_index() / kLanes; };
  const auto rows_of = [&](int use) {
    const int position = range.tile_start(use) + threadIdx.x;
    const bool inside = position >= range.first && position <= range.last;
    return inside ? cache_row(problem, tile.row.slot, tile.kv_head, position) : -1;
  };
  const auto fetch = [&](int plane, int rows) {
    const auto* codes = static_cast<const uint8_t*>(plane == 0 ? problem.keys : problem.values);
#pragma unroll 4
    for (int pass = 0; pass < kLanes; ++pass) {
      const int row = __shfl_sync(kAllLanes, rows, key_of(pass));
      copy_async(&staged[plane][pass][threadIdx.x],
                 codes + int64_t{max(row, 0)} * kHeadSize + dimension, row >= 0);
    }
  };
  const auto widen = [&](int plane, int use) {
    auto& ring = plane == 0 ? shared.keys : shared.values;
    Panel<kTileKeys>& panel = ring.await_empty(range.first_use + use)[dimension / kPanelColumns];
    await_copies<1>();
    // The second panel's lanes start with their second vector, and so use the other banks.
    const bool swaps = dimension >= kPanelColumns;
    uint4 next_codes = staged[plane][0][threadIdx.x];
#pragma unroll
    for (int pass = 0; pass < kLanes; ++pass) {
      const uint4 codes = next_codes;
      if (pass + 1 < kLanes) {
        next_codes = staged[plane][pass + 1][threadIdx.x];
      }
#pragma unroll
      for (int turn = 0; turn < 2; ++turn) {
        const bool second = swaps != (turn == 1);
        panel.at(kWarpSize * warp_index() + key_of(pass), dimension % kPanelColumns + 8 * second) =
            decode(problem.codec, second ? uint2{codes.z, codes.w} : uint2{codes.x, codes.y});
      }
    }
    asm volatile("fence.proxy.async.shared::cta; bar.sync 5, 128;" ::: "memory");
    if (threadIdx.x == 0) {
      ring.fill_of(range.first_use + use).arrive();
    }
  };
  int next_rows = rows_of(0);
#pragma unroll 1
  for (int use = -1; use < tiles; ++use) {
    const int later_rows = rows_of(use + 2);
#pragma unroll
    for (int plane = 0; plane < 2; ++plane) {
      if (use >= 0) {
        widen(plane, use);
      }
      if (use + 1 < tiles) {
        fetch(plane, next_rows);
      }
      commit_copies();
    }
    next_rows = later_rows;
  }
}

// Only tiles with positions of earlier steps need widening. The others lie widened in `qkv`, where
// whatever follows the row is finite too. The places of a stripe are not adjacent there.
template <int kHeadSize>
__device__ void produce_coded(const AttentionProblem& problem, const QueryTile& tile,
                              KeyRange range, const CUtensorMap& qkv_map,
                              Shared<kHeadSize>& shared) {
  const int first_new = ceil_div(tile.row.start, kTileKeys) - range.first / kTileKeys;
  const int old_tiles = problem.spec.stripe ? range.tiles() : min(range.tiles(), max(0, first_new));
  if (old_tiles > 0) {
    // A ring's barriers tell only two phases apart, so no warp may run ahead of the first.
    asm volatile("bar.sync 5, 128;" ::: "memory");
    widen_tiles(problem, tile, range, old_tiles, shared);
  }
  if (old_tiles < range.tiles() && warp_index() == 0) {
    const int key_column = (problem.spec.query_heads + tile.kv_head) * kHeadSize;
    const Source source{{&qkv_map, &qkv_map},
                        {key_column, key_column + problem.spec.kv_heads * kHeadSize},
                        kTileKeys};
    const auto row_of = [&](int position) {
      return tile.row.first_token + position - tile.row.start;
    };
    copy_tiles(source, range, old_tiles, row_of, shared);
  }
}

// A spare warp brings the start of a tile's page table to L1, ahead of the one that copies.
__device__ void scout(const AttentionProblem& problem, const QueryTile& tile) {
  const int first = first_place(problem, tile.first_position()) >> problem.page_shift;
  const int32_t* pages = problem.batch.state.page_table(problem.group, tile.row.slot);
  const int last = last_place(problem, tile.last_position()) >> problem.page_shift;
  const int page = max(min(first + lane_index(), last), 0);
  asm volatile("prefetch.global.L1 [%0];" ::"l"(pages + page));
}

// The two consumers take turns at issuing products, so that their softmaxes never coincide.
__device__ void await_tensor_cores(int consumer) {
  asm volatile("bar.sync %0, 256;" ::"r"(3 + consumer) : "memory");
}

__device__ void pass_tensor_cores(int consumer) {
  asm volatile("bar.arrive %0, 256;" ::"r"(4 - consumer) : "memory");
}

// What a consumer knows of its block's progress.
struct Turns {
  // A ring's barriers tell only two phases apart. So a consumer that has sat out a tile stays away
  // from them until the other has seen all of that tile's keys and values arrive.
  __device__ void catch_up() {
    if (has_sat_out) {
      asm volatile("bar.sync %0, 256;" ::"r"(6 + consumer) : "memory");
    }
    has_sat_out = false;
  }

  __device__ void let_other_catch_up() const {
    asm volatile("bar.arrive %0, 256;" ::"r"(7 - consumer) : "memory");
  }

  int consumer;
  bool takes_next_short_tile = consumer == 0;
  bool has_sat_out = false;
  int uses = 0;  // of the rings
};

// Adds a range's keys to the softmax, and its values to the outputs. The queries are in place.
template <int kHeadSize>
__device__ void attend_range(KeyRange range, int consumer, bool is_alone, OnlineSoftmax& softmax,
                             float (&outputs)[kHeadSize / 8][4], Shared<kHeadSize>& shared) {
  float scores[kTileKeys / 8][4] = {};
  uint4 weights[kTileKeys / 16];
  const uint64_t queries = describe_operand(shared.queries[0].vectors[64 * consumer]);
  const auto issue_scores = [&](int use) {
    const uint64_t keys = describe_operand(shared.keys.await_full(range.first_use + use));
    begin_products();
#pragma unroll
    for (int step = 0; step < kHeadSize / 16; ++step) {
      static_assert(kTileQueries == kTileKeys);
      const int offset = step / 4 * sizeof(Panel<kTileKeys>) / 16 + step % 4 * kNextColumns;
      multiply_panels(scores, queries + offset, keys + offset, step > 0);
    }
    commit_products();
  };
  const auto issue_outputs = [&](int use) {
    const uint64_t values =
        describe_operand(shared.values.await_full(range.first_use + use), sizeof(Panel<kTileKeys>));
    begin_products();
#pragma unroll
    for (int step = 0; step < kTileKeys / 16; ++step) {
      multiply_registers(outputs, weights[step], values + step * kNextRows);
    }
    commit_products();
  };
  const auto release = [&](auto& ring, int use) {
    if (lane_index() < (is_alone ? 2 : 1)) {
      ring.drain_of(range.first_use + use).arrive();
    }
  };
  const auto weigh_scores = [&](int use) {
    pin(scores);
    release(shared.keys, use);
    softmax.weigh(scores, range.tile_start(use));
  };
  const auto pack_weights = [&] {
#pragma unroll
    for (int step = 0; step < kTileKeys / 16; ++step) {
      weights[step] = OnlineSoftmax::operand(scores, step);
    }
  };

  issue_scores(0);
  await_products<0>();
  weigh_scores(0);
  softmax.rescale(outputs);
  pack_weights();
  pin(outputs);
  const int tiles = range.tiles();
  if (!is_alone && consumer == 1 && tiles > 1) {
    pass_tensor_cores(consumer);
  }
  for (int use = 1; use < tiles; ++use) {
    if (!is_alone) {
      await_tensor_cores(consumer);
    }
    issue_scores(use);
    issue_outputs(use - 1);
    if (!is_alone && (consumer == 0 || use + 1 < tiles)) {
      pass_tensor_cores(consumer);
    }
    await_products<1>();
    weigh_scores(use);
    pin(scores);
    await_products<0>();
    pin(outputs);
    release(shared.values, use - 1);
    softmax.rescale(outputs);
    pack_weights();
    pin(outputs);
  }
  issue_outputs(tiles - 1);
  await_products<0>();
  pin(outputs);
  release(shared.values, tiles - 1);
}

template <int kHeadSize>
__device__ void consume(const AttentionProblem& problem, const QueryTile& tile, Turns& turns,
                        Shared<kHeadSize>& shared) {
  const bool is_alone = tile.count <= kTileQueries / 2;
  turns.takes_next_short_tile ^= is_alone;
  if (is_alone && turns.takes_next_short_tile) {
    tile.for_each_span(problem, [&](KeySpan span) { turns.uses += KeyRange{span}.tiles(); });
    turns.has_sat_out = true;
    return;
  }
  const int first_row = 16 * (warp_index() - 4);
  const int first_query = is_alone ? first_row % (kTileQueries / 2) : first_row;
  const auto place = [&](int index, int dimension) -> uint4& {
    return shared.queries[dimension / kPanelColumns].at(first_row + index,
                                                        dimension % kPanelColumns);
  };
  OnlineSoftmax softmax(problem, tile, first_query);
  float outputs[kHeadSize / 8][4] = {};
  tile.for_each_span(problem, [&](KeySpan span) {
    if (problem.spec.rotary_size == kHeadSize) {
      load_whole_queries<kHeadSize>(problem, tile, span, first_query, place);
    } else {
      load_queries<kHeadSize>(problem, tile, span, first_query, place);
    }
    asm volatile("fence.proxy.async.shared::cta; bar.sync %0, 128;" ::"r"(1 + turns.consumer)
                 : "memory");
    const KeyRange range{span, turns.uses};
    softmax.enter(tile, span);
    turns.catch_up();
    attend_range(range, turns.consumer, is_alone, softmax, outputs, shared);
    turns.uses += range.tiles();
  });
  turns.catch_up();  // in case there was no span
  if (is_alone) {
    turns.let_other_catch_up();
  }
  softmax.finish(outputs, place);
  store_outputs<kHeadSize>(problem, tile, first_query, place);
}

// A thread finds the block's tile of one round. Tiles get shorter as they go, so blocks take them
// to and fro.
__device__ QueryTile find_tile(const AttentionProblem& problem, int round) {
  const int number = round * gridDim.x + (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
  return number < query_tile_count(problem, kTileQueries) ? QueryTile(problem, kTileQueries, number)
                                                          : QueryTile();
}

template <class Work>
__device__ void for_each_tile(const QueryTile* tiles, int rounds, Work work) {
  for (int round = 0; round < rounds; ++round) {
    if (tiles[round].count > 0) {
      work(tiles[round]);
    }
  }
}

#endif

template <int kHeadSize, bool kWidens>
__global__ void __launch_bounds__(kThreads, 1)
    hopper_attention_kernel(const __grid_constant__ AttentionProblem problem, int rounds,
                            const __grid_constant__ CUtensorMap key_map,
                            const __grid_constant__ CUtensorMap value_map) {
#ifdef SAPWOOD_HOPPER
  extern __shared__ __align__(kPanelAlignment) uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<kHeadSize>*>(memory);
  if (threadIdx.x == 0) {
    constexpr int kConsumerWarps = 8;
    shared.keys.reset(kConsumerWarps);
    shared.values.reset(kConsumerWarps);
  }
  if (threadIdx.x < rounds) {
    shared.tiles[threadIdx.x] = find_tile(problem, threadIdx.x);
  }
  __syncthreads();
  take_turn();
  if (const int warpgroup = warpgroup_index(); warpgroup == 0) {
    become_producer();
    int uses = 0;
    if (kWidens || warp_index() == 0) {
      for_each_tile(shared.tiles, rounds, [&](const QueryTile& tile) {
        if (warp_index() == 0) {
          tile.hint(problem);
        }
        tile.for_each_span(problem, [&](KeySpan span) {
          const KeyRange range{span, uses};
          if constexpr (kWidens) {
            produce_coded(problem, tile, range, key_map, shared);
          } else {
            produce(problem, tile, range, key_map, value_map, shared);
          }
          uses += range.tiles();
        });
      });
    } else if (warp_index() == 1) {
      for_each_tile(shared.tiles, rounds, [&](const QueryTile& tile) { scout(problem, tile); });
    }
  } else {
    become_consumer();
    Turns turns{warpgroup - 1};
    for_each_tile(shared.tiles, rounds,
                  [&](const QueryTile& tile) { consume(problem, tile, turns, shared); });
    turns.catch_up();
  }
#endif
}

template <int kHeadSize>
void launch_attention(const Queue& queue, const AttentionProblem& problem) {
  // Only rows of the pool are ever asked for, so the map need not know how many there are.
  const auto map_of = [&](const void* plane) {
    return make_tensor_map(plane, INT32_MAX, kHeadSize, kHeadSize, box_tokens(problem.page_shift));
  };
  const int tiles = query_tile_count(problem, kTileQueries);
  const int waves = ceil_div(tiles, kMostRounds * queue.multiprocessors);
  const int blocks = std::min(tiles, waves * queue.multiprocessors);
  const int rounds = ceil_div(tiles, blocks);
  Grid grid{dim3(blocks), kThreads, sizeof(Shared<kHeadSize>), false};
  if (problem.codec.code == CacheCode::kNone) {
    launch(queue, hopper_attention_kernel<kHeadSize, false>, grid, problem, rounds,
           map_of(problem.keys), map_of(problem.values));
  } else {
    grid.shared_bytes += sizeof(StagedCodes<kHeadSize>);
    const Tensor& qkv = problem.qkv;
    launch(
        queue, hopper_attention_kernel<kHeadSize, true>, grid, problem, rounds,
        make_tensor_map(qkv.data, problem.batch.shape.tokens, qkv.columns, qkv.stride, kTileKeys),
        {});
  }
}

}  // namespace

bool hopper_attention_takes(const Queue& queue, const AttentionSpec& spec, int page_tokens) {
  return queue.generation == 9 && page_tokens >= kMinPageTokens &&
         (spec.head_size == 64 || spec.head_size == 128);
}

void attend_long_rows_hopper(const Queue& queue, const AttentionProblem& problem) {
  if (problem.spec.head_size == 64) {
    launch_attention<64>(queue, problem);
  } else {
    launch_attention<128>(queue, problem);
  }
}

}  // namespace sapwood::cuda
