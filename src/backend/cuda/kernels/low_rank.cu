// Rows are dealt into tiles of 16 that share their factors: once in a step for most sites, and anew
// for those of experts and of the head. Each site then takes two launches, in which a tile is the
// rows of the matrix instruction:
//
//   shrink  a block multiplies 1,024 inputs by 16 rows of `down`, and stores these partial sums
//   expand  a block adds the partial sums up, multiplies them by 256 rows of `up`, adds that to
//           what the product wrote, and applies the gate
//
// Decoding is bound by latency, so both read the tiles and their first factors before they wait for
// the kernel ahead. Prompts are bound by the traffic of the product's output. A token's sums are
// taken in one order, whatever else is in the batch.
#include "backend/cuda/kernels/gate.cuh"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/low_rank.h"
#include "backend/cuda/kernels/primitives.cuh"

namespace sapwood::cuda {
namespace {

using Kind = LowRankSite::Kind;

constexpr int kItems = ItemTile::kItems;
constexpr int kRankStep = LowRankTerm::kRankStep;
constexpr int kThreads = LowRankWork::kBlockSums;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kWarpInputs = LowRankWork::kSplitInputs / kWarps;
constexpr int kWarpColumns = LowRankTerm::kOutputStep;
constexpr int kBlockColumns = kWarps * kWarpColumns;
constexpr int kTilingThreads = 1024;

struct Job : LowRankOperands {
  Job(const LowRankArguments& arguments, const LowRankWork& given)
      : LowRankOperands(arguments),
        bank(arguments.bank),
        work(given),
        tiling(site, input.rows, work.adapters) {}

  int tile_uses() const {
    return bank ? tiling.tiles() * tiling.uses : ceil_div(input.rows, kItems);
  }

  AdapterBank bank;
  LowRankWork work;
  ItemTiling tiling;
  int tile_blocks = 0;  // of the grid, for each use of a tile
};

// A counting sort, in which groups take their tiles in whatever order they ask. It never releases
// early, and fences at its end, because the others read the tiles before they wait.
__global__ void __launch_bounds__(kTilingThreads)
    tile_kernel(const __grid_constant__ Job job, const int32_t* token_slots) {
  const ItemTiling& tiling = job.tiling;
  ItemTile* tiles = job.work.tiles;
  int32_t* places = job.work.places;  // first counts, then each group's next place among the tiles
  const auto for_each = [](int count, auto visit) {
    for (int index = threadIdx.x; index < count; index += kTilingThreads) {
      visit(index);
    }
    __syncthreads();
  };
  const auto group_of = [&](int item) {
    const int row = item / tiling.visits;
    const int token = job.tokens != nullptr ? job.tokens[row] : row;
    const int adapter = job.bank.slot_adapters[token_slots[token]];
    const int member = job.site.is_routed() ? job.routing.experts[item] : 0;
    return adapter == AdapterBank::kNone ? tiling.groups - 1 : adapter * tiling.members + member;
  };
  __shared__ int taken_places;
  if (threadIdx.x == 0) {
    taken_places = 0;
  }
  await_inputs();
  for_each(tiling.groups, [&](int group) { places[group] = 0; });
  for_each(tiling.tiles() * kItems, [&](int place) {
    tiles[place / kItems].adapter = AdapterBank::kNone;
    tiles[place / kItems].items[place % kItems] = -1;
  });
  for_each(tiling.items, [&](int item) { atomicAdd(&places[group_of(item)], 1); });
  for_each(tiling.groups, [&](int group) {
    places[group] = atomicAdd(&taken_places, round_up(__ldcg(&places[group]), kItems));
  });
  for_each(tiling.items, [&](int item) {
    const int group = group_of(item);
    const int place = atomicAdd(&places[group], 1);
    ItemTile& tile = tiles[place / kItems];
    tile.adapter = group + 1 < tiling.groups ? group / tiling.members : AdapterBank::kNone;
    tile.member = group % tiling.members;
    tile.items[place % kItems] = item;
  });
  __threadfence();
}

struct Term {
  const Bf16* down = nullptr;
  const Bf16* up = nullptr;
  int rank = 0;
  float scale = 0;
};

struct Visit {
  int row;  // -1: none
  int index;
};

// A block's use of a tile.
struct Share {
  __device__ explicit Share(const Job& given)
      : job(given),
        use(blockIdx.x / job.tile_blocks),
        block(blockIdx.x % job.tile_blocks),
        tile(job.work.tiles[use / job.tiling.uses]),
        head(use % job.tiling.uses) {}

  __device__ Term term(int part) const {
    const int adapter = job.bank ? tile.adapter : AdapterBank::kNone;
    const int member = job.site.is_routed() ? tile.member : head;
    if (adapter == AdapterBank::kNone) {
      return {};
    }
    const std::byte* image = job.bank.images + adapter * job.bank.image_bytes;
    const LowRankTerm found =
        reinterpret_cast<const LowRankTerm*>(image)[job.site.term(member, part)];
    return {reinterpret_cast<const Bf16*>(image + found.down_offset),
            reinterpret_cast<const Bf16*>(image + found.up_offset), found.rank, found.scale};
  }

  // With no bank, tiles are runs of rows.
  __device__ Visit visit(int place) const {
    if (!job.bank) {
      return {use * kItems + place < job.input.rows ? use * kItems + place : -1, 0};
    }
    const int item = tile.items[place];
    if (item < 0 || !job.site.is_routed()) {
      return {item, head};
    }
    return {item / job.tiling.visits, item % job.tiling.visits};
  }

  const Job& job;
  int use;
  int block;
  const ItemTile& tile;
  int head;
};

// A tile's blocks are [splits, rank steps, parts].
__global__ void __launch_bounds__(kThreads) shrink_kernel(const __grid_constant__ Job job) {
  constexpr int kLoads = kWarpInputs / 32;
  release_successor();
  const Share share(job);
  const int steps = share.block / job.site.parts;
  const int first_row = steps % job.work.rank_steps * kRankStep;
  const int row = lane_index() / 4;
  const Visit visits[2] = {share.visit(row), share.visit(row + 8)};
  const Term term = share.term(share.block % job.site.parts);
  if (first_row >= term.rank) {
    await_inputs();
    return;
  }
  const int split = steps / job.work.rank_steps;
  const int first_input = (split * kWarps + warp_index()) * kWarpInputs + lane_index() % 4 * 8;
  const auto load = [&](uint4(&vectors)[kLoads], const Bf16* source, bool present) {
#pragma unroll
    for (int index = 0; index < kLoads; ++index) {
      const int input = first_input + 32 * index;
      vectors[index] =
          present && input < job.site.inputs ? vector_at<uint4>(source + input) : uint4{};
    }
  };
  uint4 weights[2][kLoads];
  load(weights[0], term.down + int64_t{first_row + row} * job.site.inputs, true);
  load(weights[1], term.down + int64_t{first_row + row + 8} * job.site.inputs, true);
  await_inputs();
  uint4 inputs[2][kLoads];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto [own_row, index] = visits[half];
    load(inputs[half], row_of<Bf16>(job.input, own_row) + job.site.first_input(index),
         own_row >= 0);
  }

  __shared__ __align__(8) float warp_sums[kWarps][kThreads];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float sums[4] = {};
#pragma unroll
    for (int index = 0; index < kLoads; ++index) {
      multiply_vectors(sums, inputs[0][index], inputs[1][index], weights[half][index]);
    }
    float* target = &warp_sums[warp_index()][row * kRankStep + 8 * half + lane_index() % 4 * 2];
    vector_at<float2>(target) = {sums[0], sums[1]};
    vector_at<float2>(target + 8 * kRankStep) = {sums[2], sums[3]};
  }
  __syncthreads();
  float total = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    total += warp_sums[warp][threadIdx.x];
  }
  job.work.shrunk[int64_t{blockIdx.x} * kThreads + threadIdx.x] = total;
}

// The same for a table, whose inputs each pick a column of `down`.
__global__ void __launch_bounds__(kThreads) look_up_kernel(const __grid_constant__ Job job) {
  const Share share(job);
  const int64_t row = share.block * kRankStep + threadIdx.x % kRankStep;
  const Visit visit = share.visit(threadIdx.x / kRankStep);
  const Term term = share.term(0);
  take_turn();
  float value = 0;
  if (row < term.rank && visit.row >= 0) {
    value = term.down[row * job.site.inputs + *row_of<int32_t>(job.input, visit.row)];
  }
  job.work.shrunk[int64_t{blockIdx.x} * kThreads + threadIdx.x] = value;
}

// Eight adjacent sums of one token, as they lie in memory.
template <class Stored>
struct Eight;

template <>
struct Eight<float> {
  __device__ static Eight of(const float (&sums)[8]) {
    return {{sums[0], sums[1], sums[2], sums[3]}, {sums[4], sums[5], sums[6], sums[7]}};
  }
  __device__ float2 pair(int index) const {
    const float4 four = index < 2 ? low : high;
    return index % 2 == 0 ? float2{four.x, four.y} : float2{four.z, four.w};
  }

  float4 low;
  float4 high;
};

template <>
struct Eight<Bf16> {
  __device__ static Eight of(const float (&sums)[8]) {
    return {{pack_pair(sums[0], sums[1]), pack_pair(sums[2], sums[3]), pack_pair(sums[4], sums[5]),
             pack_pair(sums[6], sums[7])}};
  }
  __device__ float2 pair(int index) const {
    return unpack_pair(index == 0 ? bits.x : index == 1 ? bits.y : index == 2 ? bits.z : bits.w);
  }

  uint4 bits;
};

// Of which only the first `count` exist, unless they are aligned.
template <class Stored>
__device__ Eight<Stored> load_eight(const Stored* source, int count, bool is_aligned) {
  if (is_aligned) {
    return vector_at<Eight<Stored>>(source);
  }
  float sums[8];
#pragma unroll
  for (int index = 0; index < 8; ++index) {
    sums[index] = index < count ? static_cast<float>(source[index]) : 0;
  }
  return Eight<Stored>::of(sums);
}

template <class Stored>
__device__ void store_eight(const float (&sums)[8], Stored* target, int count, bool is_aligned) {
  if (is_aligned) {
    vector_at<Eight<Stored>>(target) = Eight<Stored>::of(sums);
    return;
  }
#pragma unroll
  for (int index = 0; index < 8; ++index) {
    if (index < count) {
      target[index] = static_cast<Stored>(sums[index]);
    }
  }
}

// A warp's 32 rows of `up`, at 16 of their ranks. They are dealt out over four matrix instructions
// so that a lane ends up with eight adjacent columns.
struct Factors {
  Factors() = default;
  __device__ Factors(const Term& term, int column, int first_rank) {
    const int row = lane_index() / 4;
    const Bf16* first = term.up + int64_t{column + row / 2 * 8 + row % 2} * term.rank + first_rank +
                        lane_index() % 4 * 4;
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      pieces[index] =
          first_rank < term.rank ? vector_at<uint2>(first + 2 * index * term.rank) : uint2{};
    }
  }

  __device__ void multiply(const Bf16* shrunk, float (&sums)[4][4]) const {
    const uint2 high = vector_at<uint2>(shrunk + 4 * lane_index());
    const uint2 low = vector_at<uint2>(shrunk + 4 * lane_index() + 8 * kRankStep);
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      multiply_add(sums[index], {high.x, low.x, high.y, low.y}, pieces[index]);
    }
  }

  uint2 pieces[4];
};

// Each thread adds up one of the tile's sums for each side and rank step, into [steps, sides].
template <int kSides>
__device__ void join_splits(const Share& share, int part, const Term (&terms)[kSides],
                            Bf16* joined) {
  constexpr int kInFlight = 8 / kSides;
  const Job& job = share.job;
  const int split_sums = job.work.rank_steps * job.site.parts * kThreads;
  const int splits = LowRankWork::splits(job.site);
  const float* source =
      job.work.shrunk + share.use * job.work.tile_sums(job.site) + part * kThreads + threadIdx.x;
#pragma unroll 1
  for (int rank = 0; rank < max(terms[0].rank, terms[kSides - 1].rank); rank += kRankStep) {
    float totals[kSides] = {};
#pragma unroll 1
    for (int first = 0; first < splits; first += kInFlight) {
      float partial[8];
#pragma unroll
      for (int index = 0; index < 8; ++index) {
        const int split = first + index / kSides;
        const int side = index % kSides;
        partial[index] = split < splits && rank < terms[side].rank
                             ? source[split * split_sums + side * kThreads]
                             : 0;
      }
#pragma unroll
      for (int index = 0; index < 8; ++index) {
        totals[index % kSides] += partial[index];
      }
    }
#pragma unroll
    for (int side = 0; side < kSides; ++side, joined += kThreads) {
      joined[threadIdx.x] = __float2bfloat16(totals[side] * terms[side].scale);
    }
    source += job.site.parts * kThreads;
  }
  __syncthreads();
}

// A tile's blocks each take some columns. A gated one has two sides: its columns of both parts.
template <class Stored, int kSides, bool kAligned = true>
__global__ void __launch_bounds__(kThreads, kAligned ? 4 : 2)
    expand_kernel(const __grid_constant__ Job job) {
  const LowRankSite& site = job.site;
  const Share share(job);
  int part = 0;
  int block = share.block;
  for (; block * kBlockColumns >= site.outputs(part); ++part) {
    block -= ceil_div(site.outputs(part), kBlockColumns);
  }
  // A warp beyond the end repeats the first one's work, and stores nothing.
  const int warp_column = block * kBlockColumns + warp_index() * kWarpColumns;
  const int factor_column = warp_column < site.outputs(part) ? warp_column : 0;
  const int column = warp_column + lane_index() % 4 * 8;
  const int count = site.outputs(part) - column;
  const Visit visits[2] = {share.visit(lane_index() / 4), share.visit(lane_index() / 4 + 8)};
  const auto is_mine = [&](int half) { return visits[half].row >= 0 && count > 0; };
  const auto place = [&](const Tensor& tensor, int half, int side) {
    return row_of<Stored>(tensor, visits[half].row) + visits[half].index * site.starts[site.parts] +
           site.starts[part + side] + column;
  };

  Term terms[kSides];
  Factors first_factors[kSides];
#pragma unroll
  for (int side = 0; side < kSides; ++side) {
    terms[side] = share.term(part + side);
    first_factors[side] = {terms[side], factor_column, 0};
  }
  take_turn();
  const bool replaces = site.is_routed();
  if (kSides == 1 ? terms[0].rank == 0 && !replaces : share.visit(0).row < 0) {
    return;
  }

  Eight<Stored> products[kSides][2] = {};
#pragma unroll
  for (int index = 0; index < 2 * kSides; ++index) {
    if (const int side = index / 2, half = index % 2; is_mine(half) && !replaces) {
      products[side][half] = load_eight(place(job.sums, half, side), count, kAligned);
    }
  }

  extern __shared__ uint4 memory[];
  auto* joined = reinterpret_cast<Bf16*>(memory);
  join_splits(share, part, terms, joined);

  float sums[kSides][4][4];
#pragma unroll
  for (int side = 0; side < kSides; ++side) {
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      const float2 pair = products[side][index % 2].pair(index / 2);
      sums[side][index / 2][index % 2 * 2] = pair.x;
      sums[side][index / 2][index % 2 * 2 + 1] = pair.y;
    }
    if (terms[side].rank > 0) {
      first_factors[side].multiply(joined + side * kThreads, sums[side]);
    }
  }
#pragma unroll
  for (int side = 0; side < kSides; ++side) {
#pragma unroll 1
    for (int step = 1; step * kRankStep < terms[side].rank; ++step) {
      Factors(terms[side], factor_column, step * kRankStep)
          .multiply(joined + (step * kSides + side) * kThreads, sums[side]);
    }
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float results[8];
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      const auto total = [&](int side) { return sums[side][index / 2][2 * half + index % 2]; };
      results[index] = kSides == 1 ? total(0) : apply_gate(site.gate, total(0), total(kSides - 1));
    }
    if (is_mine(half)) {
      store_eight(results, place(kSides == 1 ? job.sums : job.gated, half, 0), count, kAligned);
    }
  }
}

// Adds the terms of a token's experts to its sums, by weight. A thread takes four columns.
__global__ void __launch_bounds__(kThreads) weigh_kernel(const __grid_constant__ Job job) {
  take_turn();
  const int width = job.sums.columns;
  const int column = 4 * (blockIdx.y * kThreads + threadIdx.x);
  if (column >= width) {
    return;
  }
  const auto* terms = static_cast<const Bf16*>(job.work.pair_terms) + column;
  float4& target = vector_at<float4>(row_of<float>(job.sums, blockIdx.x) + column);
  float4 sum = target;
#pragma unroll 4
  for (int visit = 0; visit < job.site.visits; ++visit) {
    const int64_t pair = blockIdx.x * job.site.visits + visit;
    sum = sum + unpack_four(vector_at<uint2>(terms + pair * width)) * job.routing.weights[pair];
  }
  target = sum;
}

bool is_aligned(const LowRankSite& site, const Tensor& sums) {
  const auto is_whole = [](int64_t columns) { return columns % 8 == 0; };
  return reinterpret_cast<uintptr_t>(sums.data) % 16 == 0 && is_whole(sums.stride) &&
         std::all_of(site.starts, site.starts + site.parts + 1, is_whole);
}

void launch_expansion(const Queue& queue, Job job) {
  const bool gated = job.site.gate != Gate::kNone;
  for (int part = 0; part < (gated ? 1 : job.site.parts); ++part) {
    job.tile_blocks += ceil_div(job.site.outputs(part), kBlockColumns);
  }
  const bool is_rounded = job.sums.dtype == DType::kBF16;
  auto kernel = is_rounded ? expand_kernel<Bf16, 1> : expand_kernel<float, 1>;
  if (!is_aligned(job.site, job.sums)) {
    SAPWOOD_CHECK(!gated);  // its outputs are the inputs of another product
    kernel = is_rounded ? expand_kernel<Bf16, 1, false> : expand_kernel<float, 1, false>;
  } else if (gated) {
    kernel = expand_kernel<Bf16, 2>;
  }
  const int joined_bytes = job.work.rank_steps * (gated ? 2 : 1) * kThreads * int{sizeof(Bf16)};
  launch(queue, kernel, {dim3(job.tile_uses() * job.tile_blocks), kThreads, joined_bytes}, job);
}

}  // namespace

void tile_items(const Queue& queue, const LowRankArguments& arguments, const LowRankWork& work) {
  launch(queue, tile_kernel, {dim3(1), kTilingThreads}, Job(arguments, work),
         arguments.batch.token_slots);
}

void shrink(const Queue& queue, const LowRankArguments& arguments, const LowRankWork& work) {
  Job job(arguments, work);
  job.tile_blocks = static_cast<int>(work.tile_sums(job.site) / kThreads);
  launch(queue, job.site.kind == Kind::kTable ? look_up_kernel : shrink_kernel,
         {dim3(job.tile_uses() * job.tile_blocks), kThreads}, job);
}

// Several visits of a token would add to the same sums, so their terms are first laid side by side.
void expand(const Queue& queue, const LowRankArguments& arguments, const LowRankWork& work) {
  const Job job(arguments, work);
  if (job.site.kind != Kind::kExpertsDown) {
    launch_expansion(queue, job);
    return;
  }
  const Tensor& sums = job.sums;
  Job apart = job;
  apart.sums =
      Tensor::dense(work.pair_terms, DType::kBF16, sums.rows, job.site.visits * sums.columns);
  launch_expansion(queue, apart);
  launch(queue, weigh_kernel, {dim3(sums.rows, ceil_div(sums.columns, 4 * kThreads)), kThreads},
         job);
}

}  // namespace sapwood::cuda
