// Attention for rows that feed one token, with the bits that flash_attention_hopper.cu gives the
// same token: the same tiles of keys, the same softmax, and the same chains of matrix instructions.
// Head norms, rotation and the cache write are fused in. Bound by reading the cache.
//
// Work: a block takes up to 8 query heads of one key head through all of a row's tiles. A warp has
// a quarter of a tile's keys for the scores, and a quarter of the dimensions for the outputs. In
// between, each works out the whole softmax.
//
// Memory: tiles of keys and of values take turns in three slots of shared memory. The first
// three load while the kernel ahead still runs, and the new token is put in later.
#include "backend/cuda/kernels/cache_codec.cuh"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/load_matrices.cuh"
#include "backend/cuda/kernels/query_tile.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kBlockHeads = 8;
constexpr int kSlots = 3;
constexpr int kTileKeys = kHopperTileKeys;
static_assert(kTileKeys == kThreads);

template <int kHeadSize>
using Head = Bf16[kHeadSize + 8];  // the padding spreads 8 rows over all banks
template <int kHeadSize>
using Tile = Head<kHeadSize>[kTileKeys];
using Scores = float4[kTileKeys / 16][kWarpSize];

template <int kHeadSize>
struct Shared {
  Tile<kHeadSize> slots[kSlots];
  Head<kHeadSize> new_token[2];
  union {
    Head<kHeadSize> queries[2 * kBlockHeads];  // and in the end their outputs
    Scores scores;
  };
};

// One block's way through a row's cache, in items: a tile's keys, its values, the next keys. Thread
// i looks up position i of each tile, and its warp copies that position.
template <int kHeadSize>
class CacheWalk {
 public:
  __device__ CacheWalk(const AttentionProblem& problem, const QueryTile& tile,
                       Shared<kHeadSize>& shared)
      : span{first_place(problem, tile.row.start), tile.row.start},
        first_item(span.first / kTileKeys * 2),
        end_item(span.last / kTileKeys * 2 + 2),
        problem_(problem),
        tile_(tile),
        shared_(shared),
        next_item_(first_item),
        next_row_(look_up()) {}

  __device__ void load_next() {
    if (next_item_ < end_item) {
      const int vector = lane_index() % kLanes;
      const uint4* source = cached(next_item_ % 2, 0) + vector;
      auto* targets = shared_.slots[next_item_ % kSlots] + kWarpSize * warp_index();
#pragma unroll
      for (int first = 0; first < kWarpSize; first += kWarpSize / kLanes) {
        const int key = first + lane_index() / kLanes;
        const int row = __shfl_sync(kAllLanes, next_row_, key);
        copy_async(&targets[key][8 * vector], source + int64_t{max(row, 0)} * kLanes, row >= 0);
      }
    }
    commit_copies();
    if (++next_item_ % 2 == 0) {
      next_row_ = look_up();
    }
  }

  // Waits for the warp's share of the oldest item in flight.
  __device__ const auto& await(int item) const {
    auto& slot = shared_.slots[item % kSlots];
    await_copies<kSlots - 1>();
    __syncwarp();
    const int key = span.last - item / 2 * kTileKeys;
    if (key / kWarpSize == warp_index() && lane_index() < kLanes) {
      vector_at<uint4>(&slot[key][8 * lane_index()]) =
          vector_at<uint4>(&shared_.new_token[item % 2][8 * lane_index()]);
    }
    __syncwarp();
    return slot;
  }

  // Brings the queries and the new key and value to shared memory, and caches the last two.
  __device__ void prepare_heads(int new_row) const {
    const AttentionSpec& spec = problem_.spec;
    const int dimension = threadIdx.x % kLanes * 8;
    const int vectors = tile_.count + 2;
    for (int first = warp_index() * kWarpSize; first < vectors * kLanes; first += kThreads) {
      const int index = (first + lane_index()) / kLanes;
      const int plane = index - tile_.count;
      const int head = plane < 0 ? tile_.query(index).head
                                 : spec.query_heads + plane * spec.kv_heads + tile_.kv_head;
      const uint4 vector =
          RawHead<kHeadSize>(problem_, tile_.row.first_token, plane < 2 ? head : -1, dimension)
              .finish(spec);
      if (plane < 0) {
        vector_at<uint4>(&shared_.queries[index][dimension]) = vector;
      } else if (plane < 2) {
        vector_at<uint4>(&shared_.new_token[plane][dimension]) = vector;
        cached(plane, new_row)[dimension / 8] = vector;
      }
    }
  }

  const KeySpan span;
  const int first_item;
  const int end_item;

 private:
  static constexpr int kLanes = kHeadSize / 8;

  __device__ uint4* cached(int plane, int64_t row) const {
    return static_cast<uint4*>(plane == 0 ? problem_.keys : problem_.values) + row * kLanes;
  }

  // A cache row of the next item, or -1 if the position is not to be read.
  __device__ int look_up() const {
    const int position = next_item_ / 2 * kTileKeys + threadIdx.x;
    return position >= span.first && position < span.last
               ? cache_row(problem_, tile_.row.slot, tile_.kv_head, position)
               : -1;
  }

  const AttentionProblem& problem_;
  const QueryTile& tile_;
  Shared<kHeadSize>& shared_;
  int next_item_;
  int next_row_;
};

// The upper 8 rows of the left operands are in use, and the others hold zeros.
template <int kHeadSize>
__device__ void publish_scores(const uint4 (&queries)[kHeadSize / 32], const Tile<kHeadSize>& tile,
                               Scores& published) {
  constexpr int kColumns = kWarpSize / 8;
  const auto* keys = &tile[kWarpSize * warp_index() + lane_index() % 8];
  float scores[kColumns][4] = {};
#pragma unroll
  for (int step = 0; step < kHeadSize / 32; ++step) {
#pragma unroll
    for (int index = 0; index < kColumns; ++index) {
      const uint4 key = load_matrices<false>(&keys[8 * index][32 * step + lane_index() / 8 * 8]);
      multiply_add(scores[index], {queries[step].x, 0, queries[step].y, 0}, {key.x, key.y});
      multiply_add(scores[index], {queries[step].z, 0, queries[step].w, 0}, {key.z, key.w});
    }
  }
#pragma unroll
  for (int index = 0; index < kColumns; index += 2) {
    published[2 * warp_index() + index / 2][lane_index()] = {
        scores[index][0], scores[index][1], scores[index + 1][0], scores[index + 1][1]};
  }
}

template <int kHeadSize>
__device__ void absorb(int first_key, const Scores& published, const Tile<kHeadSize>& tile,
                       OnlineSoftmax& softmax, float (&outputs)[kHeadSize / kWarps / 8][4]) {
  float scores[kTileKeys / 8][4];
#pragma unroll
  for (int index = 0; index < kTileKeys / 8; ++index) {
    const float4 both = published[index / 2][lane_index()];
    scores[index][0] = index % 2 == 0 ? both.x : both.z;
    scores[index][1] = index % 2 == 0 ? both.y : both.w;
    scores[index][2] = scores[index][3] = -INFINITY;
  }
  softmax.weigh(scores, first_key);
  softmax.rescale(outputs);
  const int dimension = warp_index() * kHeadSize / kWarps + lane_index() / 16 * 8;
#pragma unroll
  for (int step = 0; step < kTileKeys / 16; ++step) {
    const uint4 weights = OnlineSoftmax::operand(scores, step);
#pragma unroll
    for (int index = 0; index < kHeadSize / kWarps / 8; index += 2) {
      const uint4 values =
          load_matrices<true>(&tile[16 * step + lane_index() % 16][dimension + 8 * index]);
      multiply_add(outputs[index], {weights.x, 0, weights.z, 0}, {values.x, values.y});
      multiply_add(outputs[index + 1], {weights.x, 0, weights.z, 0}, {values.z, values.w});
    }
  }
}

template <int kHeadSize>
__global__ void __launch_bounds__(kThreads, 3)
    ordered_decode_kernel(const __grid_constant__ AttentionProblem problem) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<kHeadSize>*>(memory);
  release_successor();
  const QueryTile tile = QueryTile::of_single_row(problem, kBlockHeads, blockIdx.y, blockIdx.x);
  CacheWalk walk(problem, tile, shared);
  const int new_row = cache_row(problem, tile.row.slot, tile.kv_head, walk.span.last);
#pragma unroll 1
  for (int slot = 0; slot < kSlots; ++slot) {
    walk.load_next();
  }
  hint_head_norms(problem.spec);

  await_inputs();
  walk.prepare_heads(new_row);
  __syncthreads();
  uint4 queries[kHeadSize / 32];
#pragma unroll
  for (int step = 0; step < kHeadSize / 32; ++step) {
    queries[step] = load_matrices<false>(
        &shared.queries[min(lane_index() % 8, tile.count - 1)][32 * step + lane_index() / 8 * 8]);
  }
  __syncthreads();
  OnlineSoftmax softmax(problem, tile, 0);
  softmax.enter(tile, walk.span);
  float outputs[kHeadSize / kWarps / 8][4] = {};
#pragma unroll 1
  for (int item = walk.first_item; item < walk.end_item; item += 2) {
    publish_scores<kHeadSize>(queries, walk.await(item), shared.scores);
    __syncwarp();
    walk.load_next();
    const auto& values = walk.await(item + 1);
    __syncthreads();
    absorb<kHeadSize>(item / 2 * kTileKeys, shared.scores, values, softmax, outputs);
    __syncthreads();
    walk.load_next();
  }
  const auto place = [&](int index, int dimension) -> uint4& {
    return vector_at<uint4>(&shared.queries[index][dimension]);
  };
  softmax.finish(outputs, [&](int index, int dimension) -> uint4& {
    return place(index, warp_index() * kHeadSize / kWarps + dimension);
  });
  __syncthreads();
  if (warp_index() == 0) {
    store_outputs<kHeadSize>(problem, tile, 0, place);
  }
}

template <int kHeadSize>
void launch_rows(const Queue& queue, const AttentionProblem& problem) {
  const dim3 blocks(problem.spec.kv_heads * ceil_div(problem.group_size(), kBlockHeads),
                    problem.batch.shape.single_rows);
  launch(queue, ordered_decode_kernel<kHeadSize>, {blocks, kThreads, sizeof(Shared<kHeadSize>)},
         problem);
}

}  // namespace

void attend_single_rows_in_order(const Queue& queue, const AttentionProblem& problem) {
  (problem.spec.head_size == 64 ? launch_rows<64> : launch_rows<128>)(queue, problem);
}

}  // namespace sapwood::cuda
