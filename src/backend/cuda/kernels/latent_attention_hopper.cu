// Latent attention on Hopper, for 64 queries that share their rows. Bound by the tensor cores and
// by how fast rows arrive, about equally.
//
// Work: the outputs fill the registers of two warpgroups, each of which keeps half the dimensions.
// The leader also computes the scores and the softmax, and hands the weights to the follower.
//
// Memory: the queries and two tiles of 64 rows fill shared memory. A third warpgroup gathers the
// rows in 16-byte copies, since a selection's rows lie anywhere, or widens packed ones.
#include "backend/cuda/kernels/hopper.cuh"
#include "backend/cuda/kernels/latent_share.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kThreads = 3 * kWarpgroupSize;
constexpr int kTileRows = 64;
constexpr int kLatentPanels = kLatentSize / kPanelColumns;
static_assert(kTileRows == kWideQueries && kLatentRotarySize == kPanelColumns);

using Tile = Panel<kTileRows>[kLatentPanels + 1];
using Weights = uint4[kTileRows / 16];

struct alignas(kPanelAlignment) Shared {
  Tile queries;
  Tile tiles[2];
  // From each thread of the leader to the same thread of the follower.
  union {
    uint4 weights[kTileRows / 16][kWarpgroupSize];
    LatentSoftmax::Totals totals[kWarpgroupSize];
  };
  float2 decays[kWarpgroupSize];
  Barrier filled[2];
  Barrier drained[2];
};

#ifdef SAPWOOD_HOPPER

constexpr int kWarpRows = 16;

__device__ int first_warp_row() {
  return warp_index() % 4 * kWarpRows;
}

__device__ int own_thread() {
  return threadIdx.x % kWarpgroupSize;
}

__device__ auto places_in(Tile& tile) {
  return [&tile](int row, int vector) {
    return &tile[vector / 8].at(first_warp_row() + row, vector % 8 * 8);
  };
}

// The matrix instructions read shared memory through another proxy than threads write it.
__device__ void expose_copies() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Each thread arrives once its copies have landed, and for packed rows also after its stores.
template <bool kPacked>
__device__ void produce(const LatentProblem& problem, const LatentShare& share, int tiles,
                        Shared& shared) {
  const int first_entry = share.begin + first_warp_row() + lane_index() % kWarpRows;
  int row = share.cache_row(first_entry);
  for (int tile = 0; tile < tiles; ++tile) {
    const RowFetch<kWarpRows, kPacked> rows(problem, row);
    row = share.cache_row(first_entry + (tile + 1) * kTileRows);
    shared.drained[tile % 2].await_phase(tile / 2 - 1);
    rows.store(problem, places_in(shared.tiles[tile % 2]));
    Barrier& filled = shared.filled[tile % 2];
    asm volatile(
        "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&filled))
        : "memory");
    if constexpr (kPacked) {
      filled.arrive();
    }
  }
  commit_copies();
  await_copies<0>();
}

__device__ const Tile& await_tile(Shared& shared, int tile) {
  shared.filled[tile % 2].await_phase(tile / 2);
  expose_copies();
  return shared.tiles[tile % 2];
}

// The leader's side of a handover: waits until the follower has read the last one.
template <class Write>
__device__ void hand_over(Write write) {
  asm volatile("bar.sync 1, 256;" ::: "memory");
  write();
  asm volatile("bar.arrive 2, 256;" ::: "memory");
}

__device__ void await_handover() {
  asm volatile("bar.arrive 1, 256; bar.sync 2, 256;" ::: "memory");
}

template <int kPanels>
__device__ void multiply_rows(const Tile& queries, const Tile& rows,
                              float (&sums)[kTileRows / 8][4]) {
  const uint64_t left = describe_operand(queries);
  const uint64_t right = describe_operand(rows);
  begin_products();
#pragma unroll
  for (int step = 0; step < 4 * kPanels; ++step) {
    const int offset = step / 4 * sizeof(Panel<kTileRows>) / 16 + step % 4 * kNextColumns;
    multiply_panels(sums, left + offset, right + offset, step > 0);
  }
  commit_products();
  await_products<0>();
  pin(sums);
}

// One warpgroup's half of the outputs.
class HalfOutputs {
 public:
  __device__ explicit HalfOutputs(int half) : first_panel_(half * kLatentPanels / 2) {}

  // Also gives the tile back to the producer.
  __device__ void add(Shared& shared, int tile, const Weights& weights, float2 decay) {
    const uint64_t values =
        describe_operand(&shared.tiles[tile % 2][first_panel_], sizeof(Panel<kTileRows>));
    // Peaks soon stop rising.
    if (__any_sync(kAllLanes, decay.x != 1 || decay.y != 1)) {
      rescale(low_, decay);
      rescale(high_, decay);
    }
    pin(low_);
    pin(high_);
    begin_products();
#pragma unroll
    for (int step = 0; step < kTileRows / 16; ++step) {
      constexpr int kTwoPanels = 2 * sizeof(Panel<kTileRows>) / 16;
      multiply_registers(low_, weights[step], values + step * kNextRows);
      multiply_registers(high_, weights[step], values + kTwoPanels + step * kNextRows);
    }
    commit_products();
    await_products<0>();
    pin(low_);
    pin(high_);
    if (lane_index() == 0) {
      shared.drained[tile % 2].arrive();
    }
  }

  __device__ void store(const LatentPass& pass, const LatentShare& share,
                        const LatentSoftmax::Totals& totals) const {
    const int column = first_panel_ * kPanelColumns;
    store_latents(pass, share, first_warp_row(), column, low_, totals);
    store_latents(pass, share, first_warp_row(), column + 2 * kPanelColumns, high_, totals);
  }

 private:
  int first_panel_;
  LatentOutputs low_ = {};
  LatentOutputs high_ = {};
};

template <int kPanels>
__device__ void lead(const LatentPass& pass, const LatentShare& share, int tiles, Shared& shared) {
  const int query = first_warp_row() + lane_index() % kWarpRows;
  copy_rows<kWarpRows>(pass.problem, query < share.queries ? share.first_query + query : -1,
                       query_row, places_in(shared.queries));
  commit_copies();
  LatentSoftmax softmax(pass.problem, share, first_warp_row());
  await_copies<0>();
  expose_copies();
  asm volatile("bar.sync 3, 128;" ::: "memory");

  HalfOutputs outputs(0);
  float scores[kTileRows / 8][4] = {};
  for (int tile = 0; tile < tiles; ++tile) {
    multiply_rows<kPanels>(shared.queries, await_tile(shared, tile), scores);
    Weights weights;
    const float2 decay = softmax.weigh(scores, share.begin + tile * kTileRows, weights);
    hand_over([&] {
#pragma unroll
      for (int step = 0; step < kTileRows / 16; ++step) {
        shared.weights[step][own_thread()] = weights[step];
      }
      shared.decays[own_thread()] = decay;
    });
    outputs.add(shared, tile, weights, decay);
  }
  const LatentSoftmax::Totals totals = softmax.totals();
  hand_over([&] { shared.totals[own_thread()] = totals; });
  outputs.store(pass, share, totals);
}

__device__ void follow(const LatentPass& pass, const LatentShare& share, int tiles,
                       Shared& shared) {
  HalfOutputs outputs(1);
  for (int tile = 0; tile < tiles; ++tile) {
    await_tile(shared, tile);
    await_handover();
    Weights weights;
#pragma unroll
    for (int step = 0; step < kTileRows / 16; ++step) {
      weights[step] = shared.weights[step][own_thread()];
    }
    outputs.add(shared, tile, weights, shared.decays[own_thread()]);
  }
  await_handover();
  outputs.store(pass, share, LatentSoftmax::Totals(shared.totals[own_thread()]));
}

#endif

template <int kPanels, bool kPacked>
__global__ void __launch_bounds__(kThreads, 1)
    hopper_latent_attention_kernel(const __grid_constant__ LatentPass pass) {
#ifdef SAPWOOD_HOPPER
  extern __shared__ __align__(kPanelAlignment) uint4 memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  const LatentShare share(pass, kWideQueries);
  if (share.queries <= 0) {
    return;
  }
  if (threadIdx.x < 2) {
    constexpr int kConsumerWarps = 8;
    shared.filled[threadIdx.x].reset(kPacked ? 2 * kWarpgroupSize : kWarpgroupSize);
    shared.drained[threadIdx.x].reset(kConsumerWarps);
  }
  __syncthreads();
  take_turn();
  share.report(pass);
  const int tiles = ceil_div(share.end - share.begin, kTileRows);
  // Of 168 registers each, the other two take what the producer can spare.
  if (const int warpgroup = warpgroup_index(); warpgroup == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 104;");
    produce<kPacked>(pass.problem, share, tiles, shared);
  } else if (warpgroup == 1) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 208;");
    lead<kPanels>(pass, share, tiles, shared);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 192;");
    follow(pass, share, tiles, shared);
  }
#endif
}

template <int kPanels>
auto kernel_for(const LatentProblem& problem) {
  return problem.packed ? hopper_latent_attention_kernel<kPanels, true>
                        : hopper_latent_attention_kernel<kPanels, false>;
}

}  // namespace

void attend_latents_hopper(const Queue& queue, const LatentPass& pass, dim3 blocks) {
  launch(queue,
         pass.problem.spec.rotary_size > 0 ? kernel_for<kLatentPanels + 1>(pass.problem)
                                           : kernel_for<kLatentPanels>(pass.problem),
         {blocks, kThreads, sizeof(Shared), false}, pass);
}

}  // namespace sapwood::cuda
