// The indexer's two passes: scoring every pool for every token, and choosing the best.
//
// Scores: a warp keeps one token's queries in registers and streams tiles of 16 keys past them,
// straight from the cache. Neighbouring warps take neighbouring tokens, and so share keys in L1.
// Bound by memory in decoding, and by the tensor cores in a prefill.
//
// Choice: a block finds one token's threshold digit by digit, with a histogram for each, and then
// lists what reaches it in order. Bound by reading the scores four times from L2.
#include "backend/cuda/kernels/latent.cuh"
#include "backend/cuda/kernels/running_sum.cuh"
#include "ops/tree_mask.h"

namespace sapwood::cuda {
namespace {

constexpr int kScoreWarps = 4;
constexpr int kTileKeys = 16;
constexpr int kVectors = kIndexHeadSize / 32;

// A lane's share of pools g and g + 8 of a tile. The last pool stands in for those beyond it.
template <bool kPacked>
struct KeyTile {
  using Stored = std::conditional_t<kPacked, uint2, uint4>;

  Stored vectors[2][kVectors];
  float scales[2] = {};

  __device__ KeyTile(const IndexProblem& problem, CacheRows rows, int first_pool, int pools) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int number =
          problem.key_number(rows, min(first_pool + 8 * half + lane_index() / 4, pools - 1));
      int64_t offset = int64_t{number} * kIndexHeadSize * sizeof(Bf16);
      if constexpr (kPacked) {
        offset = problem.packing().codes_offset(number);
        scales[half] =
            vector_at<float>(problem.key_plane + problem.packing().scales_offset(number));
      }
#pragma unroll
      for (int vector = 0; vector < kVectors; ++vector) {
        vectors[half][vector] =
            (&vector_at<Stored>(problem.key_plane + offset))[4 * vector + lane_index() % 4];
      }
    }
  }

  __device__ void widen(uint4 (&keys)[2][kVectors]) const {
#pragma unroll
    for (int index = 0; index < 2 * kVectors; ++index) {
      const int half = index / kVectors;
      if constexpr (kPacked) {
        keys[half][index % kVectors] = widen_scaled(vectors[half][index % kVectors], scales[half]);
      } else {
        keys[half][index % kVectors] = vectors[half][index % kVectors];
      }
    }
  }
};

// A lane's share of one token's queries, eight heads to a tile, and the weights of their scores.
template <int kHeads>
struct TokenQueries {
  uint4 vectors[kHeads / 8][kVectors];
  float weights[kHeads / 8][2];

  __device__ TokenQueries(const IndexProblem& problem, int token) {
    const IndexerSpec& spec = problem.spec;
#pragma unroll
    for (int tile = 0; tile < kHeads / 8; ++tile) {
      const int head = min(8 * tile + lane_index() / 4, spec.heads - 1);
      const Bf16* query = row_of<Bf16>(problem.queries, token) + head * kIndexHeadSize;
#pragma unroll
      for (int vector = 0; vector < kVectors; ++vector) {
        vectors[tile][vector] = vector_at<uint4>(query + 32 * vector + lane_index() % 4 * 8);
      }
#pragma unroll
      for (int own = 0; own < 2; ++own) {
        const int summed = 8 * tile + lane_index() % 4 * 2 + own;
        weights[tile][own] =
            summed < spec.heads ? row_of<float>(problem.weights, token)[summed] : 0;
      }
    }
  }

  // For pools g and g + 8, over the lane's own heads.
  __device__ void add_scores(const uint4 (&keys)[2][kVectors], float (&totals)[2]) const {
#pragma unroll
    for (int tile = 0; tile < kHeads / 8; ++tile) {
      float sums[4] = {};
#pragma unroll
      for (int vector = 0; vector < kVectors; ++vector) {
        multiply_vectors(sums, keys[0][vector], keys[1][vector], vectors[tile][vector]);
      }
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        totals[index / 2] += weights[tile][index % 2] * fmaxf(sums[index], 0);
      }
    }
  }
};

template <int kHeads, bool kPacked>
__global__ void __launch_bounds__(kScoreWarps* kWarpSize)
    score_pools_kernel(const __grid_constant__ IndexProblem problem, int first_token, Tensor scores,
                       int splits) {
  const IndexerSpec& spec = problem.spec;
  const int warp = blockIdx.x * kScoreWarps + warp_index();
  const int split = warp / scores.rows;
  const int token = first_token + warp % scores.rows;
  const int position = TreeMask::of(problem.batch, token).depth();
  const int pools = spec.sparsity.finished_pools(position);
  take_turn();
  if (split >= splits || split * kTileKeys >= pools || !spec.sparsity.leaves_out(position)) {
    return;
  }
  const TokenQueries<kHeads> queries(problem, token);
  const CacheRows rows = problem.rows_of(token);
  KeyTile<kPacked> next(problem, rows, split * kTileKeys, pools);
  for (int first = split * kTileKeys; first < pools; first += splits * kTileKeys) {
    uint4 keys[2][kVectors];
    next.widen(keys);
    next = KeyTile<kPacked>(problem, rows, first + splits * kTileKeys, pools);
    float totals[2] = {};
    queries.add_scores(keys, totals);
    const float upper = warp_reduce<1, 4>(totals[0], Sum{});
    const float lower = warp_reduce<1, 4>(totals[1], Sum{});
    if (const int half = lane_index() % 4; half < 2) {
      row_of<float>(scores, token - first_token)[first + 8 * half + lane_index() / 4] =
          half == 0 ? upper : lower;
    }
  }
}

template <int kHeads>
auto score_kernel_for(const IndexProblem& problem) {
  return problem.packed ? score_pools_kernel<kHeads, true> : score_pools_kernel<kHeads, false>;
}

constexpr int kChoiceThreads = 1024;
constexpr int kThreadScores = 8;
constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;
constexpr int kThreadBins = kBins / kChoiceThreads;
static_assert(kBins % kChoiceThreads == 0);

// Adjacent scores as integers in the same order. NaN is the lowest, at 1, and 0 is no pool.
struct Ranks {
  uint32_t values[kThreadScores] = {};

  __device__ Ranks(const float* scores, int first, int pools) {
    const Octet given = Octet::load(scores + (first < pools ? first : 0));
#pragma unroll
    for (int index = 0; index < kThreadScores; ++index) {
      const float score = (index < 4 ? &given.low.x : &given.high.x)[index % 4];
      const uint32_t bits = score == 0 ? 0 : __float_as_uint(score);
      const uint32_t rank = isnan(score) ? 1 : bits >> 31 ? ~bits : bits | 1U << 31;
      values[index] = first + index < pools ? rank : 0;
    }
  }
};

struct Scan {
  int before;  // the sum over earlier threads
  int total;
};

__device__ Scan scan_block(int value) {
  __shared__ int totals[kChoiceThreads / kWarpSize];
  const int running = running_sum(value);
  __syncthreads();
  if (lane_index() == kWarpSize - 1) {
    totals[warp_index()] = running;
  }
  __syncthreads();
  const int total = lane_index() < kChoiceThreads / kWarpSize ? totals[lane_index()] : 0;
  return {running - value + __reduce_add_sync(kAllLanes, lane_index() < warp_index() ? total : 0),
          __reduce_add_sync(kAllLanes, total)};
}

// The rank of the last pool to be chosen, and how many of that very rank are.
struct Threshold {
  uint32_t rank;
  int ties;
};

__device__ Threshold find_threshold(const float* scores, int pools, int wanted) {
  __shared__ int bins[kBins];  // the highest digit first
  __shared__ Threshold found;
  Threshold known{0, wanted};
  for (int top = 32; top > 0; top -= kDigitBits) {
    const int shift = max(top - kDigitBits, 0);
    const uint32_t last_digit = (1U << (top - shift)) - 1;
    int* own_bins = bins + threadIdx.x * kThreadBins;
    for (int bin = 0; bin < kThreadBins; ++bin) {
      own_bins[bin] = 0;
    }
    __syncthreads();
    for (int first = kThreadScores * threadIdx.x; first < pools;
         first += kThreadScores * kChoiceThreads) {
      const Ranks ranks(scores, first, pools);
#pragma unroll
      for (const uint32_t rank : ranks.values) {
        if (const uint32_t digit = (rank ^ known.rank) >> shift; rank > 0 && digit <= last_digit) {
          atomicAdd(&bins[last_digit - digit], 1);
        }
      }
    }
    __syncthreads();
    int own_count = 0;
    for (int bin = 0; bin < kThreadBins; ++bin) {
      own_count += own_bins[bin];
    }
    int higher = scan_block(own_count).before;
    for (int bin = 0; bin < kThreadBins; higher += own_bins[bin++]) {
      if (higher < known.ties && known.ties <= higher + own_bins[bin]) {
        const uint32_t digit = last_digit - (threadIdx.x * kThreadBins + bin);
        found = {known.rank | digit << shift, known.ties - higher};
      }
    }
    __syncthreads();
    known = found;
  }
  return known;
}

// Calls `list(entry of the selection, depth of the token)` for the tokens of the chosen pools.
template <class List>
__device__ void list_chosen(const Sparsity& sparsity, const float* scores, int pools,
                            const Threshold& threshold, List list) {
  static_assert(kThreadScores * kChoiceThreads < 1 << 15);
  int above = 0;
  int tied = 0;
  for (int start = 0; start < pools; start += kThreadScores * kChoiceThreads) {
    const int first = start + kThreadScores * threadIdx.x;
    const Ranks ranks(scores, first, pools);
    // One scan carries both counts, each in 16 bits.
    const auto counts_of = [&](uint32_t rank) {
      return (rank > threshold.rank) + ((rank == threshold.rank) << 16);
    };
    int counts = 0;
#pragma unroll
    for (const uint32_t rank : ranks.values) {
      counts += counts_of(rank);
    }
    auto [before, total] = scan_block(counts);
#pragma unroll
    for (int index = 0; index < kThreadScores; ++index) {
      const uint32_t rank = ranks.values[index];
      const int tied_before = tied + (before >> 16);
      if (rank > threshold.rank || (rank == threshold.rank && tied_before < threshold.ties)) {
        const int place = above + (before & 0xffff) + min(tied_before, threshold.ties);
        for (int member = 0; member < sparsity.pool_tokens; ++member) {
          list(place * sparsity.pool_tokens + member,
               (first + index) * sparsity.pool_tokens + member);
        }
      }
      before += counts_of(rank);
    }
    above += total & 0xffff;
    tied += total >> 16;
  }
}

__global__ void __launch_bounds__(kChoiceThreads)
    choose_pools_kernel(const __grid_constant__ IndexProblem problem, int first_token,
                        Tensor all_scores) {
  const Sparsity& sparsity = problem.spec.sparsity;
  const int token = first_token + blockIdx.x;
  const TreeMask path = TreeMask::of(problem.batch, token);
  const int position = path.depth();
  const CacheRows rows = problem.rows_of(token);
  int32_t* selection = row_of<int32_t>(problem.selection, token);
  take_turn();

  // What no score decides: all positions, or those of the unfinished pool.
  const int attended = sparsity.attended(position);
  const int chosen = sparsity.leaves_out(position) ? sparsity.top_tokens : 0;
  for (int entry = chosen + threadIdx.x; entry < attended; entry += kChoiceThreads) {
    selection[entry] = rows[path.position_of(position + 1 - attended + entry)];
  }
  if (chosen == 0) {
    return;
  }
  const float* scores = row_of<float>(all_scores, blockIdx.x);
  const int pools = sparsity.finished_pools(position);
  const Threshold threshold = find_threshold(scores, pools, sparsity.top_pools());
  list_chosen(sparsity, scores, pools, threshold,
              [&](int entry, int depth) { selection[entry] = rows[path.position_of(depth)]; });
}

}  // namespace

void select_positions(const Queue& queue, const IndexProblem& problem, int first_token,
                      Tensor scores) {
  const int wanted_warps = 16 * queue.multiprocessors;
  const int splits = std::clamp(wanted_warps / scores.rows, 1, scores.columns / kTileKeys);
  const Grid grid{.blocks = dim3(ceil_div(scores.rows * splits, kScoreWarps)),
                  .threads = kScoreWarps * kWarpSize,
                  .shares_multiprocessor = false};
  launch(queue,
         problem.spec.heads <= 32 ? score_kernel_for<32>(problem)
                                  : score_kernel_for<kMaxIndexHeads>(problem),
         grid, problem, first_token, scores, splits);
  if (problem.batch.skipped != nullptr) {
    score_moved_pools(queue, problem, first_token, scores);
  }
  launch(queue, choose_pools_kernel, {dim3(scores.rows), kChoiceThreads}, problem, first_token,
         scores);
}

}  // namespace sapwood::cuda
