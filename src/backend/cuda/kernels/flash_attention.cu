// Flash attention for rows that feed several tokens and for shared prefixes, for any GPU, head size
// and page size. Bound by the warp-wide matrix instruction.
//
// Work: a block takes a QueryTile of 64 queries, 16 for each warp, through all the keys they see.
// Memory: one tile each of keys and values in shared memory; one loads while the other is in use.
#include "backend/cuda/kernels/cache_codec.cuh"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/load_matrices.cuh"
#include "backend/cuda/kernels/online_softmax.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kTileQueries = 64;

template <int kHeadSize>
struct Shared {
  static constexpr int kTileKeys = kHeadSize <= 128 ? 64 : 32;
  using Head = Bf16[kHeadSize + 8];  // the padding spreads 8 rows over all banks

  Head queries[kTileQueries];
  Head keys[kTileKeys];
  Head values[kTileKeys];
};

// Fills a tile with the positions from `first` on, and with zeros outside the span. Codes have to
// pass through registers; bfloat16 is copied in the background.
template <int kHeadSize, class Cached, class Head, int kTileKeys>
__device__ void load_positions(const AttentionProblem& problem, const QueryTile& tile, void* plane,
                               int first, KeySpan span, Head (&target)[kTileKeys]) {
  constexpr int kLanes = kHeadSize / 8;
  constexpr int kStep = kThreads / kLanes;
  const int dimension = threadIdx.x % kLanes * 8;
  const int own = threadIdx.x / kLanes;
  [[maybe_unused]] Cached codes[kTileKeys / kStep] = {};
#pragma unroll
  for (int offset = 0; offset < kTileKeys; offset += kStep) {
    const int position = first + own + offset;
    const int nearest = min(max(position, span.first), span.last);
    const bool present = position == nearest && dimension < problem.spec.head_size;
    const int row = cache_row(problem, tile.row.slot, tile.kv_head, nearest);
    const Cached* source =
        cached_vectors<Cached>(problem, plane, row) + (present ? dimension / 8 : 0);
    if constexpr (kIsCoded<Cached>) {
      load_once(codes[offset / kStep], source, present);
    } else {
      copy_async(&target[own + offset][dimension], source, present);
    }
  }
#pragma unroll
  for (int offset = 0; kIsCoded<Cached> && offset < kTileKeys; offset += kStep) {
    vector_at<uint4>(&target[own + offset][dimension]) =
        decode(problem.codec, codes[offset / kStep]);
  }
  commit_copies();
}

template <int kHeadSize, class Cached, class Place>
__device__ void attend_span(const AttentionProblem& problem, const QueryTile& tile, KeySpan span,
                            Place place, OnlineSoftmax& softmax, float (&outputs)[kHeadSize / 8][4],
                            Shared<kHeadSize>& shared) {
  constexpr int kTileKeys = Shared<kHeadSize>::kTileKeys;
  const int first_key = span.first / kTileKeys * kTileKeys;
  const int end_key = span.last + 1;
  const auto load_tile = [&](void* plane, int first, auto& target) {
    load_positions<kHeadSize, Cached>(problem, tile, plane, first, span, target);
  };

  load_tile(problem.keys, first_key, shared.keys);
  const int first_query = 16 * warp_index();
  load_queries<kHeadSize>(problem, tile, span, first_query, place);
  softmax.enter(tile, span);
  const int lane_row = lane_index() % 16;
  const int lane_column = lane_index() / 16 * 8;
  for (int first = first_key; first < end_key; first += kTileKeys) {
    await_copies<0>();
    __syncthreads();
    load_tile(problem.values, first, shared.values);
    float scores[kTileKeys / 8][4] = {};
#pragma unroll
    for (int dimension = 0; dimension < kHeadSize; dimension += 16) {
      const uint4 queries =
          load_matrices<false>(&shared.queries[first_query + lane_row][dimension + lane_column]);
#pragma unroll
      for (int step = 0; step < kTileKeys / 16; ++step) {
        const uint4 keys =
            load_matrices<false>(&shared.keys[16 * step + lane_row][dimension + lane_column]);
        multiply_add(scores[2 * step], queries, {keys.x, keys.z});
        multiply_add(scores[2 * step + 1], queries, {keys.y, keys.w});
      }
    }
    await_copies<0>();
    __syncthreads();
    if (first + kTileKeys < end_key) {
      load_tile(problem.keys, first + kTileKeys, shared.keys);
    }
    softmax.weigh(scores, first);
    softmax.rescale(outputs);
#pragma unroll
    for (int step = 0; step < kTileKeys / 16; ++step) {
      const uint4 weights = OnlineSoftmax::operand(scores, step);
#pragma unroll
      for (int index = 0; index < kHeadSize / 8; index += 2) {
        const uint4 values =
            load_matrices<true>(&shared.values[16 * step + lane_row][8 * index + lane_column]);
        multiply_add(outputs[index], weights, {values.x, values.y});
        multiply_add(outputs[index + 1], weights, {values.z, values.w});
      }
    }
  }
}

template <int kHeadSize, class Cached>
__device__ void attend_tile(const AttentionProblem& problem, const QueryTile& tile,
                            Shared<kHeadSize>& shared) {
  const int first_query = 16 * warp_index();
  const auto place = [&](int index, int dimension) -> uint4& {
    return vector_at<uint4>(&shared.queries[first_query + index][dimension]);
  };
  OnlineSoftmax softmax(problem, tile, first_query);
  float outputs[kHeadSize / 8][4] = {};
  tile.for_each_span(problem, [&](KeySpan span) {
    attend_span<kHeadSize, Cached>(problem, tile, span, place, softmax, outputs, shared);
  });
  softmax.finish(outputs, place);
  store_outputs<kHeadSize>(problem, tile, first_query, place);
}

// Only the GPU knows how many tiles shared prefixes have, so blocks take turns at those.
template <int kHeadSize, class Cached>
__global__ void __launch_bounds__(kThreads)
    flash_attention_kernel(const __grid_constant__ AttentionProblem problem,
                           const PrefixPlan* prefixes) {
  extern __shared__ uint4 memory[];
  const int count = prefixes != nullptr ? prefixes->tile_count * problem.spec.kv_heads : gridDim.x;
  take_turn();
  for (int number = blockIdx.x; number < count; number += gridDim.x) {
    const QueryTile tile = prefixes != nullptr ? QueryTile::of_prefix(problem, *prefixes, number)
                                               : QueryTile(problem, kTileQueries, number);
    if (tile.count > 0) {
      attend_tile<kHeadSize, Cached>(problem, tile, *reinterpret_cast<Shared<kHeadSize>*>(memory));
    }
  }
}

void launch_tiles(const Queue& queue, const AttentionProblem& problem, int blocks,
                  const PrefixPlan* prefixes) {
  with_cache_format(problem, [&](auto head_size, auto cached) {
    launch(queue, flash_attention_kernel<head_size, decltype(cached)>,
           {dim3(blocks), kThreads, sizeof(Shared<head_size>), false}, problem, prefixes);
  });
}

}  // namespace

void attend_long_rows(const Queue& queue, const AttentionProblem& problem) {
  launch_tiles(queue, problem, query_tile_count(problem, kTileQueries), nullptr);
}

int prefix_tile_rows(const AttentionSpec& spec) {
  const bool can_share = spec.window == 0 && !spec.chunks && !spec.stripe;
  return can_share ? kTileQueries * spec.kv_heads / spec.query_heads : 0;
}

// Sinks, the values' scale and rounding wait for the merge.
void attend_prefixes(const Queue& queue, AttentionProblem problem, const SharedPrefixes& prefixes) {
  problem.spec.sinks = nullptr;
  problem.spec.value_scale = 1;
  problem.rounded = {};
  problem.output = prefixes.partials;
  problem.log_totals = prefixes.log_totals;
  launch_tiles(queue, problem, 2 * queue.multiprocessors, prefixes.plan);
}

}  // namespace sapwood::cuda
