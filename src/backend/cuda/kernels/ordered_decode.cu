// Attention for rows that feed one token, with the bits that flash_attention_hopper.cu gives the
// same token: the same tiles of keys, the same softmax, and the same chains of matrix instructions.
// Head norms, rotation and the cache write are fused in. Bound by reading the cache.
//
// Work: a block takes up to 8 query heads of one key head through all of a row's tiles. A warp has
// a quarter of a tile's keys for the scores, and a quarter of the dimensions for the outputs. In
// between, each works out the whole softmax.
//
// When rows are too few to fill the GPU, a cluster of blocks takes a row's tiles in turn, as the
// legs of a relay. Each has its scores ready before its turn. The peaks go round ahead of the sums,
// so that only the chain of products with the values is left for a turn.
//
// Memory: tiles of keys and of values take turns in three slots of shared memory. The first
// three load while the kernel ahead still runs, and the new token is put in later.
#include <algorithm>
#include <bit>

#include "backend/cuda/kernels/cache_codec.cuh"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/load_matrices.cuh"
#include "backend/cuda/kernels/online_softmax.cuh"
#include "backend/cuda/kernels/relay.cuh"

// Other GPUs get an empty kernel, which leaves some member functions unused.
#pragma nv_diag_suppress declared_but_not_referenced

namespace sapwood::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kBlockHeads = 8;
constexpr int kSlots = 3;
constexpr int kMostLegs = 8;
constexpr int kTileKeys = kHopperTileKeys;
static_assert(kTileKeys == kThreads);

template <int kHeadSize>
using Head = Bf16[kHeadSize + 8];  // the padding spreads 8 rows over all banks
template <int kHeadSize>
using Tile = Head<kHeadSize>[kTileKeys];
using Scores = float4[kTileKeys / 16][kWarpSize];

template <int kHeadSize>
constexpr int kWarpFragments = kHeadSize / kWarps / 8;  // of the outputs

template <int kHeadSize>
struct Shared {
  Tile<kHeadSize> slots[kSlots];
  Head<kHeadSize> new_token[2];
  union {
    Head<kHeadSize> queries[2 * kBlockHeads];  // and in the end their outputs
    Scores scores;
  };
  Relay<1> peaks[kWarps];
  Relay<1 + kWarpFragments<kHeadSize>> sums[kWarps];
};

#ifdef SAPWOOD_HOPPER

// The tiles of a row that fall to this block.
struct Leg {
  __device__ Leg(KeySpan given, int leg_count)
      : span(given), legs(leg_count), index(blockIdx.x & (legs - 1)) {
    const int tiles = span.last / kTileKeys - span.first / kTileKeys + 1;
    turns = (tiles + legs - 1 - index) / legs;
  }

  __device__ int first_key(int turn) const {
    return (span.first / kTileKeys + turn * legs + index) * kTileKeys;
  }
  __device__ bool is_last(int turn) const { return first_key(turn) + kTileKeys > span.last; }
  __device__ bool finishes() const { return is_last(turns - 1); }

  __device__ bool receives(int turn) const { return legs > 1 && (turn > 0 || index > 0); }
  __device__ int message(int turn) const { return index == 0 ? turn - 1 : turn; }
  __device__ bool sends(int turn) const { return legs > 1 && !is_last(turn); }
  __device__ int next() const { return (index + 1) & (legs - 1); }

  KeySpan span;
  int legs;  // a power of two
  int index;
  int turns;
};

// One block's way through a row's cache, in items: a tile's keys, its values, the next keys. Thread
// i looks up position i of each tile, and its warp copies that position.
template <int kHeadSize>
class CacheWalk {
 public:
  __device__ CacheWalk(const AttentionProblem& problem, const QueryTile& tile, const Leg& leg,
                       Shared<kHeadSize>& shared)
      : problem_(problem), tile_(tile), leg_(leg), shared_(shared), next_row_(look_up()) {}

  __device__ void load_next() {
    if (next_item_ < 2 * leg_.turns) {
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
    const int key = leg_.span.last - leg_.first_key(item / 2);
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
        if (leg_.finishes()) {
          cached(plane, new_row)[dimension / 8] = vector;
        }
      }
    }
  }

 private:
  static constexpr int kLanes = kHeadSize / 8;

  __device__ uint4* cached(int plane, int64_t row) const {
    return static_cast<uint4*>(plane == 0 ? problem_.keys : problem_.values) + row * kLanes;
  }

  // A cache row of the next item, or -1 if the position is not to be read.
  __device__ int look_up() const {
    const int position = leg_.first_key(next_item_ / 2) + threadIdx.x;
    return position >= leg_.span.first && position < leg_.span.last
               ? cache_row(problem_, tile_.row.slot, tile_.kv_head, position)
               : -1;
  }

  const AttentionProblem& problem_;
  const QueryTile& tile_;
  const Leg& leg_;
  Shared<kHeadSize>& shared_;
  int next_item_ = 0;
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

// Passes a warp's masses and outputs on, or takes them over.
template <int kFragments>
__device__ void send_sums(Relay<1 + kFragments>& relay, int block, OnlineSoftmax& softmax,
                          const float (&outputs)[kFragments][4]) {
  float2 message[1 + kFragments] = {{softmax.upper_mass(), 0}};
#pragma unroll
  for (int index = 0; index < kFragments; ++index) {
    message[1 + index] = {outputs[index][0], outputs[index][1]};
  }
  relay.send(block, message);
}

template <int kFragments>
__device__ void receive_sums(Relay<1 + kFragments>& relay, int number, OnlineSoftmax& softmax,
                             float (&outputs)[kFragments][4]) {
  float2 message[1 + kFragments];
  relay.receive(number, message);
  softmax.upper_mass() = message[0].x;
#pragma unroll
  for (int index = 0; index < kFragments; ++index) {
    outputs[index][0] = message[1 + index].x;
    outputs[index][1] = message[1 + index].y;
  }
}

using Weights = float[kTileKeys / 8][4];

template <int kHeadSize>
__device__ void weigh(const Leg& leg, int turn, Shared<kHeadSize>& shared, OnlineSoftmax& softmax,
                      Weights& scores) {
#pragma unroll
  for (int index = 0; index < kTileKeys / 8; ++index) {
    const float4 both = shared.scores[index / 2][lane_index()];
    scores[index][0] = index % 2 == 0 ? both.x : both.z;
    scores[index][1] = index % 2 == 0 ? both.y : both.w;
    scores[index][2] = scores[index][3] = -INFINITY;
  }
  const OnlineSoftmax::Logits logits = softmax.mask(scores, leg.first_key(turn));
  Relay<1>& relay = shared.peaks[warp_index()];
  if (leg.receives(turn)) {
    float2 message[1];
    relay.receive(leg.message(turn), message);
    softmax.upper_peak() = message[0].x;
  }
  softmax.raise_peaks(logits);
  if (leg.sends(turn)) {
    relay.send(leg.next(), {{softmax.upper_peak(), 0}});
  }
  softmax.exponentiate(scores, logits);
#pragma unroll
  for (int index = 0; index < kTileKeys / 8; ++index) {
    asm volatile("" : "+f"(scores[index][0]), "+f"(scores[index][1]));  // ahead of the turn
    scores[index][2] = scores[index][3] = 0;
  }
}

template <int kHeadSize>
__device__ void absorb(Weights& scores, const Tile<kHeadSize>& tile, OnlineSoftmax& softmax,
                       float (&outputs)[kWarpFragments<kHeadSize>][4]) {
  softmax.add_masses(scores);
  softmax.rescale(outputs);
  const int dimension = warp_index() * kHeadSize / kWarps + lane_index() / 16 * 8;
#pragma unroll
  for (int step = 0; step < kTileKeys / 16; ++step) {
    const uint4 weights = OnlineSoftmax::operand(scores, step);
#pragma unroll
    for (int index = 0; index < kWarpFragments<kHeadSize>; index += 2) {
      const uint4 values =
          load_matrices<true>(&tile[16 * step + lane_index() % 16][dimension + 8 * index]);
      multiply_add(outputs[index], {weights.x, 0, weights.z, 0}, {values.x, values.y});
      multiply_add(outputs[index + 1], {weights.x, 0, weights.z, 0}, {values.z, values.w});
    }
  }
}

template <int kHeadSize>
__device__ void attend_tiles(const Leg& leg, const QueryTile& tile, CacheWalk<kHeadSize>& walk,
                             Shared<kHeadSize>& shared, OnlineSoftmax& softmax,
                             float (&outputs)[kWarpFragments<kHeadSize>][4]) {
  uint4 queries[kHeadSize / 32];
#pragma unroll
  for (int step = 0; step < kHeadSize / 32; ++step) {
    queries[step] = load_matrices<false>(
        &shared.queries[min(lane_index() % 8, tile.count - 1)][32 * step + lane_index() / 8 * 8]);
  }
  __syncthreads();
  auto& relay = shared.sums[warp_index()];
#pragma unroll 1
  for (int turn = 0; turn < leg.turns; ++turn) {
    publish_scores<kHeadSize>(queries, walk.await(2 * turn), shared.scores);
    __syncwarp();
    walk.load_next();
    const auto& values = walk.await(2 * turn + 1);
    __syncthreads();
    Weights weights;
    weigh(leg, turn, shared, softmax, weights);
    if (leg.receives(turn)) {
      receive_sums(relay, leg.message(turn), softmax, outputs);
    }
    absorb<kHeadSize>(weights, values, softmax, outputs);
    if (leg.sends(turn)) {
      send_sums(relay, leg.next(), softmax, outputs);
    }
    __syncthreads();
    walk.load_next();
  }
}

template <int kHeadSize>
__device__ void finish(const AttentionProblem& problem, const QueryTile& tile,
                       Shared<kHeadSize>& shared, const OnlineSoftmax& softmax,
                       const float (&outputs)[kWarpFragments<kHeadSize>][4]) {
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

#endif

template <int kHeadSize>
__global__ void __launch_bounds__(kThreads, 3)
    ordered_decode_kernel(const __grid_constant__ AttentionProblem problem, int legs) {
#ifdef SAPWOOD_HOPPER
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<kHeadSize>*>(memory);
  release_successor();
  const QueryTile tile =
      QueryTile::of_single_row(problem, kBlockHeads, blockIdx.y, blockIdx.x / legs);
  const Leg leg({first_place(problem, tile.row.start), tile.row.start}, legs);
  CacheWalk walk(problem, tile, leg, shared);
  const int new_row = cache_row(problem, tile.row.slot, tile.kv_head, leg.span.last);
#pragma unroll 1
  for (int slot = 0; slot < kSlots; ++slot) {
    walk.load_next();
  }
  hint_head_norms(problem.spec);
  if (legs > 1) {
    shared.peaks[warp_index()].open();
    shared.sums[warp_index()].open();
    __syncwarp();
    sync_cluster();
  }
  if (leg.turns == 0) {
    return;
  }

  await_inputs();
  walk.prepare_heads(new_row);
  __syncthreads();
  OnlineSoftmax softmax(problem, tile, 0);
  softmax.enter(tile, leg.span);
  float outputs[kWarpFragments<kHeadSize>][4] = {};
  attend_tiles(leg, tile, walk, shared, softmax, outputs);
  if (leg.finishes()) {
    finish(problem, tile, shared, softmax, outputs);
  }
#endif
}

template <int kHeadSize>
void launch_rows(const Queue& queue, const AttentionProblem& problem) {
  const int head_blocks = problem.spec.kv_heads * ceil_div(problem.group_size(), kBlockHeads);
  const int rows = problem.batch.shape.single_rows;
  const unsigned room = queue.multiprocessors / (head_blocks * rows);
  const int legs = std::clamp<int>(std::bit_floor(room), 1, kMostLegs);
  const Grid grid{.blocks = dim3(head_blocks * legs, rows),
                  .threads = kThreads,
                  .shared_bytes = sizeof(Shared<kHeadSize>),
                  .cluster_blocks = static_cast<unsigned>(legs)};
  launch(queue, ordered_decode_kernel<kHeadSize>, grid, problem, legs);
}

}  // namespace

void attend_single_rows_in_order(const Queue& queue, const AttentionProblem& problem) {
  (problem.spec.head_size == 64 ? launch_rows<64> : launch_rows<128>)(queue, problem);
}

}  // namespace sapwood::cuda
