// Once in a step, tokens are dealt into tiles of 16 that share an adapter. Each site then takes two
// launches, in which a tile is the rows of the matrix instruction:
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

constexpr int kTokens = TokenTile::kTokens;
constexpr int kRankStep = LowRankTerm::kRankStep;
constexpr int kThreads = LowRankWork::kBlockSums;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kWarpInputs = LowRankWork::kSplitInputs / kWarps;
constexpr int kWarpColumns = LowRankTerm::kOutputStep;
constexpr int kBlockColumns = kWarps * kWarpColumns;
constexpr int kGroups = AdapterBank::kMaxAdapters + 1;

struct Job {
  AdapterBank bank;
  LowRankSite site;
  LowRankWork work;
  Tensor input;
  Tensor sums;
  Tensor gated;
};

// Never releases early, and fences at its end, because the others read the tiles before they wait.
__global__ void __launch_bounds__(kGroups)
    tile_kernel(const int32_t* token_slots, int tokens, const int32_t* slot_adapters,
                LowRankWork work) {
  __shared__ int places[kGroups];  // first counts, then each group's next place among the tiles
  places[threadIdx.x] = 0;
  await_inputs();
  for (int place = threadIdx.x; place < work.tile_count(tokens) * kTokens; place += kGroups) {
    work.tiles[place / kTokens].adapter = AdapterBank::kNone;
    work.tiles[place / kTokens].tokens[place % kTokens] = -1;
  }
  __syncthreads();
  for (int token = threadIdx.x; token < tokens; token += kGroups) {
    atomicAdd(&places[slot_adapters[token_slots[token]] + 1], 1);
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int group = 0, next = 0; group <= work.adapters; ++group) {
      const int count = places[group];
      places[group] = next;
      next += round_up(count, kTokens);
    }
  }
  __syncthreads();
  for (int token = threadIdx.x; token < tokens; token += kGroups) {
    const int adapter = slot_adapters[token_slots[token]];
    const int place = atomicAdd(&places[adapter + 1], 1);
    work.tiles[place / kTokens].adapter = adapter;
    work.tiles[place / kTokens].tokens[place % kTokens] = token;
  }
  __threadfence();
}

struct Term {
  const Bf16* down = nullptr;
  const Bf16* up = nullptr;
  int rank = 0;
  float scale = 0;
};

__device__ Term find_term(const Job& job, int tile, int part) {
  const int adapter = job.bank ? job.work.tiles[tile].adapter : AdapterBank::kNone;
  if (adapter == AdapterBank::kNone) {
    return {};
  }
  const std::byte* image = job.bank.images + adapter * job.bank.image_bytes;
  const LowRankTerm term = reinterpret_cast<const LowRankTerm*>(image)[job.site.first_term + part];
  return {reinterpret_cast<const Bf16*>(image + term.down_offset),
          reinterpret_cast<const Bf16*>(image + term.up_offset), term.rank, term.scale};
}

// The token of a lane's upper or lower row, or -1. With no bank, tiles are runs of tokens.
__device__ int find_token(const Job& job, int tile, int half) {
  const int row = lane_index() / 4 + 8 * half;
  if (job.bank) {
    return job.work.tiles[tile].tokens[row];
  }
  return tile * kTokens + row < job.input.rows ? tile * kTokens + row : -1;
}

// The grid is (rank steps * parts, splits, tiles).
__global__ void __launch_bounds__(kThreads) shrink_kernel(const __grid_constant__ Job job) {
  constexpr int kLoads = kWarpInputs / 32;
  const int tile = blockIdx.z;
  const int first_row = blockIdx.x / job.site.parts * kRankStep;
  const int tokens[2] = {find_token(job, tile, 0), find_token(job, tile, 1)};
  const Term term = find_term(job, tile, blockIdx.x % job.site.parts);
  if (first_row >= term.rank) {
    take_turn();
    return;
  }
  const int row = lane_index() / 4;
  const int first_input = (blockIdx.y * kWarps + warp_index()) * kWarpInputs + lane_index() % 4 * 8;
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
  take_turn();
  uint4 upper[kLoads];
  uint4 lower[kLoads];
  load(upper, row_of<Bf16>(job.input, tokens[0]), tokens[0] >= 0);
  load(lower, row_of<Bf16>(job.input, tokens[1]), tokens[1] >= 0);

  __shared__ __align__(8) float warp_sums[kWarps][kThreads];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float sums[4] = {};
#pragma unroll
    for (int index = 0; index < kLoads; ++index) {
      const uint4 high = upper[index];
      const uint4 low = lower[index];
      const uint4 factor = weights[half][index];
      multiply_add(sums, {high.x, low.x, high.y, low.y}, {factor.x, factor.y});
      multiply_add(sums, {high.z, low.z, high.w, low.w}, {factor.z, factor.w});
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
  const int64_t block = (int64_t{tile} * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  job.work.shrunk[block * kThreads + threadIdx.x] = total;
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

// One part's share of a warp's work: 32 columns for 16 tokens. The columns are dealt out over four
// matrix instructions so that a lane ends up with eight adjacent ones.
struct Expansion {
  __device__ void load_factors(int column, int first_row) {
    const int row = lane_index() / 4;
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const int64_t output = column + row / 2 * 8 + 2 * index + row % 2;
      factors[index] =
          first_row < term.rank
              ? vector_at<uint2>(term.up + output * term.rank + first_row + lane_index() % 4 * 4)
              : uint2{};
    }
  }

  // Each thread adds up one sum of the tile.
  __device__ Bf16 join_splits(const Job& job, int part, int first_row) const {
    const int split_sums = job.work.rank_steps * job.site.parts * kThreads;
    const float* source = job.work.shrunk + blockIdx.y * job.work.tile_sums(job.site) +
                          (first_row / kRankStep * job.site.parts + part) * kThreads + threadIdx.x;
    const int splits = first_row < term.rank ? LowRankWork::splits(job.site) : 0;
    float total = 0;
    for (int first = 0; first < splits; first += 8) {
      float partial[8];
#pragma unroll
      for (int index = 0; index < 8; ++index) {
        partial[index] = first + index < splits ? source[(first + index) * split_sums] : 0;
      }
#pragma unroll
      for (const float sum : partial) {
        total += sum;
      }
    }
    return __float2bfloat16(total * term.scale);
  }

  __device__ void multiply(const Bf16* shrunk) {
    const uint2 high = vector_at<uint2>(shrunk + 4 * lane_index());
    const uint2 low = vector_at<uint2>(shrunk + 4 * lane_index() + 8 * kRankStep);
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      multiply_add(sums[index], {high.x, low.x, high.y, low.y}, factors[index]);
    }
  }

  __device__ float sum(int half, int index) const { return sums[index / 2][2 * half + index % 2]; }

  Term term;
  uint2 factors[4];
  float sums[4][4] = {};
};

// The grid is (blocks of columns, tiles). A gated block has two sides: its columns of both parts.
template <class Stored, int kSides>
__global__ void __launch_bounds__(kThreads) expand_kernel(const __grid_constant__ Job job) {
  const LowRankSite& site = job.site;
  int part = 0;
  int block = blockIdx.x;
  for (; block * kBlockColumns >= site.outputs(part); ++part) {
    block -= ceil_div(site.outputs(part), kBlockColumns);
  }
  // A warp beyond the end repeats the first one's work, and stores nothing.
  const int warp_column = block * kBlockColumns + warp_index() * kWarpColumns;
  const int factor_column = warp_column < site.outputs(part) ? warp_column : 0;
  const int column = warp_column + lane_index() % 4 * 8;
  const int tokens[2] = {find_token(job, blockIdx.y, 0), find_token(job, blockIdx.y, 1)};
  const auto is_mine = [&](int half) { return tokens[half] >= 0 && column < site.outputs(part); };

  Expansion sides[kSides];
  int rank = 0;
#pragma unroll
  for (int side = 0; side < kSides; ++side) {
    sides[side].term = find_term(job, blockIdx.y, part + side);
    sides[side].load_factors(factor_column, 0);
    rank = max(rank, sides[side].term.rank);
  }
  take_turn();
  if (kSides == 1 && rank == 0) {
    return;
  }

  Eight<Stored> products[kSides][2] = {};
#pragma unroll
  for (int index = 0; index < 2 * kSides; ++index) {
    if (const int side = index / 2, half = index % 2; is_mine(half)) {
      products[side][half] = vector_at<Eight<Stored>>(row_of<Stored>(job.sums, tokens[half]) +
                                                      site.starts[part + side] + column);
    }
  }

  __shared__ __align__(8) Bf16 shrunk[2][kSides][kThreads];  // steps take turns
  for (int first_row = 0; first_row < rank; first_row += kRankStep) {
    auto& staged = shrunk[first_row / kRankStep % 2];
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      staged[side][threadIdx.x] = sides[side].join_splits(job, part + side, first_row);
    }
    __syncthreads();
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      sides[side].multiply(staged[side]);
      sides[side].load_factors(factor_column, first_row + kRankStep);
    }
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto total = [&](int side, int index) {
      const float2 pair = products[side][half].pair(index / 2);
      return (index % 2 == 0 ? pair.x : pair.y) + sides[side].sum(half, index);
    };
    float results[8];
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      results[index] = kSides == 1
                           ? total(0, index)
                           : apply_gate(site.gate, total(0, index), total(kSides - 1, index));
    }
    if (is_mine(half)) {
      const Tensor& output = kSides == 1 ? job.sums : job.gated;
      vector_at<Eight<Stored>>(row_of<Stored>(output, tokens[half]) + site.starts[part] + column) =
          Eight<Stored>::of(results);
    }
  }
}

}  // namespace

void tile_by_adapter(const Queue& queue, const Batch& batch, const AdapterBank& bank,
                     const LowRankWork& work) {
  launch(queue, tile_kernel, {dim3(1), kGroups}, batch.token_slots, batch.shape.tokens,
         bank.slot_adapters, work);
}

void add_low_rank(const Queue& queue, const LowRankArguments& arguments, const LowRankWork& work) {
  const LowRankSite& site = arguments.site;
  const Job job{arguments.bank, site, work, arguments.input, arguments.sums, arguments.gated};
  const int tokens = job.input.rows;
  const int tiles = job.bank ? work.tile_count(tokens) : ceil_div(tokens, kTokens);
  if (job.bank) {
    const dim3 blocks(work.rank_steps * site.parts, LowRankWork::splits(site), tiles);
    launch(queue, shrink_kernel, {blocks, kThreads}, job);
  }
  const bool gated = site.gate != Gate::kNone;
  int blocks = 0;
  for (int part = 0; part < (gated ? 1 : site.parts); ++part) {
    blocks += ceil_div(site.outputs(part), kBlockColumns);
  }
  const auto expand = gated                            ? expand_kernel<Bf16, 2>
                      : job.sums.dtype == DType::kBF16 ? expand_kernel<Bf16, 1>
                                                       : expand_kernel<float, 1>;
  launch(queue, expand, {dim3(blocks, tiles), kThreads}, job);
}

}  // namespace sapwood::cuda
