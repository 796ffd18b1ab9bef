// Latent attention for up to 16 queries that share their rows, on any GPU. Bound by reading the
// cache. This file also picks the kernel, and merges the pieces of decoding rows.
//
// Work: each of four warps takes a quarter of the dimensions, in both products. Their partial
// scores meet in shared memory, and each then runs the same softmax.
//
// Memory: queries stay in registers. Two tiles of 32 rows take turns in shared memory, and two
// blocks share a multiprocessor, so that some copies are always in flight. Hinting later rows into
// L2 costs an eighth of the speed.
#include "backend/cuda/kernels/hopper.cuh"
#include "backend/cuda/kernels/latent_share.cuh"
#include "backend/cuda/kernels/load_matrices.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kTileRows = 32;
constexpr int kWarpRows = kTileRows / kWarps;
constexpr int kWarpVectors = kLatentVectors / kWarps;
constexpr int kLatentSteps = kWarpVectors / 2;
constexpr int kMaxCuts = 4;

// One more vector in each row spreads the rows over the banks.
using Tile = uint4[kTileRows][kLatentVectors + kRotaryVectors + 1];
using Scores = float[kTileRows / 8][4];

struct Shared {
  Tile tiles[2];
  float4 partial_scores[kWarps][kTileRows / 8][kWarpSize];
  Barrier filled[2];
};

template <bool kTransposed>
__device__ uint4 load_matrices(const uint4* row) {
  return cuda::load_matrices<kTransposed>(reinterpret_cast<const Bf16*>(row));
}

// Fills the tiles by copies of each thread. A warp's lane i names the warp's row i of a tile.
template <bool kPacked>
class ThreadFeed {
 public:
  using Fetch = RowFetch<kWarpRows, kPacked>;

  __device__ ThreadFeed(Shared& shared, int tiles) : shared_(shared), tiles_(tiles) {}

  __device__ void fill(const LatentProblem& problem, const LatentShare& /*share*/, int tile,
                       const Fetch& rows) const {
    if (tile < tiles_) {
      rows.store(problem, [&](int index, int vector) {
        return &shared_.tiles[tile % 2][warp_index() * kWarpRows + index][vector];
      });
    }
    commit_copies();
  }

  __device__ const Tile& await(int tile) const {
    await_copies<1>();
    __syncthreads();
    return shared_.tiles[tile % 2];
  }

 private:
  Shared& shared_;
  int tiles_;
};

#ifdef SAPWOOD_HOPPER

// The same by the copy engine, which takes one instruction for a row. It cannot write zeros, so the
// share's first row stands in for those beyond its end, to be masked.
class EngineFeed {
 public:
  struct Fetch {
    __device__ Fetch(const LatentProblem& /*problem*/, int named) : row(named) {}

    int row;
  };

  __device__ EngineFeed(Shared& shared, int tiles) : shared_(shared), tiles_(tiles) {
    if (threadIdx.x < 2) {
      shared.filled[threadIdx.x].reset(kWarps);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncthreads();
  }

  __device__ void fill(const LatentProblem& problem, const LatentShare& share, int tile,
                       Fetch rows) const {
    if (tile >= tiles_ || lane_index() >= kWarpRows) {
      return;
    }
    const int bytes = problem.spec.row_size() * sizeof(Bf16);
    Barrier& filled = shared_.filled[tile % 2];
    if (lane_index() == 0) {
      filled.arrive_expecting(kWarpRows * bytes);
    }
    const int row = rows.row >= 0 ? rows.row : share.cache_row(share.begin);
    stream_bytes(shared_.tiles[tile % 2][warp_index() * kWarpRows + lane_index()],
                 cached_row(problem, row).latent, bytes, filled);
  }

  __device__ const Tile& await(int tile) const {
    shared_.filled[tile % 2].await_phase(tile / 2);
    __syncwarp();
    return shared_.tiles[tile % 2];
  }

 private:
  Shared& shared_;
  int tiles_;
};

template <bool kPacked>
using Feed = std::conditional_t<kPacked, ThreadFeed<kPacked>, EngineFeed>;
#else
template <bool kPacked>
using Feed = ThreadFeed<kPacked>;
#endif

// The warp's 128 latent dimensions in steps of 16, and last its 16 rotary ones.
class WarpQueries {
 public:
  __device__ WarpQueries(const LatentProblem& problem, const LatentShare& share)
      : rotates_(problem.spec.rotary_size > 0) {
    const auto source = [&](int half) {
      return query_row(problem,
                       share.first_query + min(lane_index() / 4 + 8 * half, share.queries - 1));
    };
    const LatentSource upper = source(0);
    const LatentSource lower = source(1);
    const auto operand = [](const Bf16* first, const Bf16* second, int dimension) {
      const int column = dimension + lane_index() % 4 * 2;
      return uint4{vector_at<uint32_t>(first + column), vector_at<uint32_t>(second + column),
                   vector_at<uint32_t>(first + column + 8),
                   vector_at<uint32_t>(second + column + 8)};
    };
#pragma unroll
    for (int step = 0; step < kLatentSteps; ++step) {
      steps_[step] = operand(upper.latent, lower.latent, 8 * first_vector(step));
    }
    steps_[kLatentSteps] =
        rotates_ ? operand(upper.rotary, lower.rotary, 16 * warp_index()) : uint4{};
  }

  __device__ void multiply(const Tile& tile, Scores& scores) const {
    const int row = lane_index() % 8 + lane_index() / 16 * 8;
#pragma unroll
    for (int step = 0; step <= kLatentSteps; ++step) {
      if (step < kLatentSteps || rotates_) {
#pragma unroll
        for (int pair = 0; pair < kTileRows / 16; ++pair) {
          const uint4 keys = load_matrices<false>(
              &tile[16 * pair + row][first_vector(step) + lane_index() / 8 % 2]);
          multiply_add(scores[2 * pair], steps_[step], {keys.x, keys.y});
          multiply_add(scores[2 * pair + 1], steps_[step], {keys.z, keys.w});
        }
      }
    }
  }

 private:
  __device__ static int first_vector(int step) {
    return step < kLatentSteps ? warp_index() * kWarpVectors + 2 * step
                               : kLatentVectors + 2 * warp_index();
  }

  bool rotates_;
  uint4 steps_[kLatentSteps + 1];
};

__device__ void sum_over_warps(Shared& shared, Scores& scores) {
#pragma unroll
  for (int index = 0; index < kTileRows / 8; ++index) {
    const float(&own)[4] = scores[index];
    shared.partial_scores[warp_index()][index][lane_index()] = {own[0], own[1], own[2], own[3]};
  }
  __syncthreads();
#pragma unroll
  for (int index = 0; index < kTileRows / 8; ++index) {
    float4 sum = shared.partial_scores[0][index][lane_index()];
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) {
      sum = sum + shared.partial_scores[warp][index][lane_index()];
    }
    scores[index][0] = sum.x;
    scores[index][1] = sum.y;
    scores[index][2] = sum.z;
    scores[index][3] = sum.w;
  }
}

__device__ void add_values(const Tile& tile, const uint4 (&weights)[kTileRows / 16],
                           LatentOutputs& outputs) {
#pragma unroll
  for (int step = 0; step < kTileRows / 16; ++step) {
    const uint4* row = tile[16 * step + lane_index() % 16] + warp_index() * kWarpVectors;
#pragma unroll
    for (int vector = 0; vector < kWarpVectors; vector += 2) {
      const uint4 values = load_matrices<true>(row + vector + lane_index() / 16);
      multiply_add(outputs[vector], weights[step], {values.x, values.y});
      multiply_add(outputs[vector + 1], weights[step], {values.z, values.w});
    }
  }
}

template <bool kPacked>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    latent_attention_kernel(const __grid_constant__ LatentPass pass) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  const LatentProblem& problem = pass.problem;
  const LatentShare share(pass, kNarrowQueries);
  if (share.queries <= 0) {
    return;
  }
  LatentSoftmax softmax(problem, share, 0);
  const int tiles = ceil_div(share.end - share.begin, kTileRows);
  const auto row_in = [&](int tile) {
    return share.cache_row(share.begin + tile * kTileRows + warp_index() * kWarpRows +
                           lane_index() % kWarpRows);
  };
  using Fetch = typename Feed<kPacked>::Fetch;
  const Feed<kPacked> feed(shared, tiles);

  // Rows of earlier steps need not wait for the kernel ahead.
  const bool starts_early = pass.cuts > 0 && !problem.spec.sparsity &&
                            !problem.batch.shape.tentative &&
                            share.begin + 2 * kTileRows < share.end_of(problem, 0);
  if (!starts_early) {
    await_inputs();
  }
  const Fetch first_rows[2] = {{problem, row_in(0)}, {problem, row_in(1)}};
  int later_row = row_in(2);
  feed.fill(problem, share, 0, first_rows[0]);
  feed.fill(problem, share, 1, first_rows[1]);
  take_turn();
  share.report(pass);
  const WarpQueries queries(problem, share);
  LatentOutputs outputs = {};
  for (int tile = 0; tile < tiles; ++tile) {
    const Fetch later_rows(problem, later_row);
    later_row = row_in(tile + 3);
    const Tile& rows = feed.await(tile);
    Scores scores = {};
    queries.multiply(rows, scores);
    sum_over_warps(shared, scores);
    uint4 weights[kTileRows / 16];
    rescale(outputs, softmax.weigh(scores, share.begin + tile * kTileRows, weights));
    add_values(rows, weights, outputs);
    __syncthreads();
    feed.fill(problem, share, tile + 2, later_rows);
  }
  store_latents(pass, share, 0, 8 * warp_index() * kWarpVectors, outputs, softmax.totals());
}

// A block for each head of each decoding row.
__global__ void __launch_bounds__(kLatentSize / 4)
    merge_latents_kernel(const __grid_constant__ LatentPass pass) {
  take_turn();
  const LatentWorkspace& workspace = pass.workspace;
  const int heads = pass.problem.spec.heads;
  const auto [first, count] = workspace.pieces[blockIdx.y];
  if (count == 1) {
    return;
  }
  float4 sum = {};
  float peak = kNoScore;
  float mass = 0;
#pragma unroll 8
  for (int piece = first; piece < first + count; ++piece) {
    const int64_t place = int64_t{piece} * heads + blockIdx.x;
    const float log_mass = workspace.log_masses[place];
    const float higher = fmaxf(peak, log_mass);
    const float decay = fast_exp2(peak - higher);
    const float weight = fast_exp2(log_mass - higher);
    sum = sum * decay +
          vector_at<float4>(workspace.outputs + place * kLatentSize + 4 * threadIdx.x) * weight;
    mass = mass * decay + weight;
    peak = higher;
  }
  vector_at<uint2>(query_latent(pass.problem, blockIdx.y * heads + blockIdx.x) + 4 * threadIdx.x) =
      pack_four(sum * __fdividef(1, mass));
  if (threadIdx.x == 0) {
    store_log_total(pass.problem.log_totals, blockIdx.y, blockIdx.x, peak + __log2f(mass));
  }
}

// A warp for each token. Never releases early, and fences at its end, because attention takes the
// counts for a plan.
__global__ void __launch_bounds__(kWarpSize)
    held_rows_kernel(const __grid_constant__ LatentProblem problem, Tensor held, int32_t* counts) {
  constexpr int kInFlight = 16;
  const int token = blockIdx.x;
  const int entries = problem.spec.sparsity.attended(TreeMask::of(problem.batch, token).depth());
  await_inputs();
  int count = 0;
  for (int first = 0; first < entries; first += kInFlight * kWarpSize) {
    int rows[kInFlight];
#pragma unroll
    for (int turn = 0; turn < kInFlight; ++turn) {
      const int entry = first + turn * kWarpSize + lane_index();
      rows[turn] = entry < entries ? row_of<int32_t>(problem.selection, token)[entry] : -1;
    }
#pragma unroll
    for (const int row : rows) {
      const bool holds = row >= 0 && problem.places.holds(row);
      const unsigned holders = __ballot_sync(kAllLanes, holds);
      if (holds) {
        const int earlier = __popc(holders & ((1U << lane_index()) - 1));
        row_of<int32_t>(held, token)[count + earlier] = problem.places.before(row);
      }
      count += __popc(holders);
    }
  }
  counts[token] = count;
  __threadfence();
}

int block_queries_for(const Queue& queue, int64_t queries_sharing_rows) {
  return queue.generation == 9 && queries_sharing_rows > kNarrowQueries ? kWideQueries
                                                                        : kNarrowQueries;
}

// The step's parts are sized for kernels with a block for each key head, so they may need cutting
// again to fill the GPU.
int cuts_for(const Queue& queue, int heads, int rows) {
  const int block_queries = block_queries_for(queue, heads);
  const int resident_blocks = queue.multiprocessors * (block_queries == kNarrowQueries ? 2 : 1);
  const int usual_parts = std::max(rows, decode_part_count(rows) - rows);
  return std::clamp(resident_blocks / (usual_parts * ceil_div(heads, block_queries)), 1, kMaxCuts);
}

void launch_pass(const Queue& queue, const LatentPass& pass, int block_queries, dim3 blocks) {
  if (block_queries == kWideQueries) {
    attend_latents_hopper(queue, pass, blocks);
  } else {
    launch(queue,
           pass.problem.packed ? latent_attention_kernel<true> : latent_attention_kernel<false>,
           {blocks, kWarps * kWarpSize, sizeof(Shared)}, pass);
  }
}

}  // namespace

void select_held_rows(const Queue& queue, const LatentProblem& problem, Tensor held,
                      int32_t* counts) {
  launch(queue, held_rows_kernel, {dim3(problem.batch.shape.tokens), kWarpSize}, problem, held,
         counts);
}

int latent_workspace_places(const Queue& queue, int heads, int max_rows) {
  int places = 0;
  for (int rows = 1; rows <= max_rows; ++rows) {
    places = std::max(places, decode_part_count(rows) * cuts_for(queue, heads, rows));
  }
  return places;
}

void attend_latents_in_order(const Queue& queue, const LatentProblem& problem,
                             const LatentWorkspace& workspace) {
  LatentPass pass{problem, workspace};
  BatchShape& shape = pass.problem.batch.shape;
  shape.single_rows = 0;
  const int queries = block_queries_for(queue, kWideQueries);
  launch_pass(queue, pass, queries,
              dim3(first_dense_block(shape.tokens, shape.rows, problem.spec.heads, queries)));
}

void attend_latents(const Queue& queue, const LatentProblem& problem,
                    const LatentWorkspace& workspace) {
  const BatchShape& shape = problem.batch.shape;
  const int heads = problem.spec.heads;
  const int singles = shape.single_rows;
  if (const int tokens = shape.tokens - singles; tokens > 0) {
    const bool sparse = static_cast<bool>(problem.spec.sparsity);
    const int queries = block_queries_for(queue, int64_t{heads} * (sparse ? 1 : shape.longest_row));
    const int blocks = sparse ? tokens * ceil_div(heads, queries)
                              : first_dense_block(tokens, shape.rows - singles, heads, queries);
    launch_pass(queue, {problem, workspace}, queries, dim3(blocks));
  }
  if (singles > 0) {
    const int queries = block_queries_for(queue, heads);
    const LatentPass pass{problem, workspace, cuts_for(queue, heads, singles)};
    launch_pass(queue, pass, queries,
                dim3(ceil_div(heads, queries) * pass.cuts, decode_part_count(singles)));
    launch(queue, merge_latents_kernel, {dim3(heads, singles), kLatentSize / 4}, pass);
  }
}

}  // namespace sapwood::cuda
