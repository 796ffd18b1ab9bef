// Products of a few rows with tiles, dense or of experts. Bound by reading the weights once.
// Decoding is about twice as fast as that, which lets a block catch up with what it fetched ahead.
//
// Work: a unit is a band of one slot's expert; a dense product has one slot. Tokens of experts
// divide the multiprocessors among them. A block has a run of units, and deals their tiles to its
// warps in equal runs. Warps meet once, at the end, to add up their shares in a fixed order.
//
// Memory: each warp streams its tiles through a ring of its own, which fills while the kernel ahead
// is still running. The input rows sit in shared memory. A norm's scale is applied to them on the
// way in, and its 1 / rms to the sums on the way out.
#include <algorithm>

#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/tile_product.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kMaxTokens = 8;
constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kRowPairs = kBandRows / 2;

enum class Role : uint8_t { kDense, kUp, kDown };

// Sizes are those of the fullest block, and offsets are into shared memory.
struct Plan {
  Role role;
  int slots;
  int joined_units;   // whose sums make the same outputs, and which one block therefore has
  int tokens;         // of a block
  bool stages_slots;  // a row for each slot, not for each token
  int staged_rows;
  int row_bytes;
  int stages;
  int ring_bytes;  // of one warp
  int terms_offset;
  int shares_offset;
  int rows_offset;
  Grid grid;
};

struct Work {
  TileProduct product;
  Routing routing;
  Plan plan;
};

struct Header {
  float squares[kWarps];
  float slot_weights[RouteSpec::kMaxSlots];
};

// The block's units, and where it keeps what belongs to them.
class Block {
 public:
  __device__ Block(const Work& work, void* memory)
      : plan_(work.plan), weights_(work.product.weights), memory_(static_cast<char*>(memory)) {
    const int runs = weights_.bands() * plan_.slots / plan_.joined_units;
    first_unit_ = runs * blockIdx.x / gridDim.x * plan_.joined_units;
    units = runs * (blockIdx.x + 1) / gridDim.x * plan_.joined_units - first_unit_;
    warp_tiles = ceil_div(units * weights_.steps(), kWarps);
  }

  __device__ int slot_of(int unit) const { return (first_unit_ + unit) % plan_.slots; }
  __device__ int band_of(int unit) const { return (first_unit_ + unit) / plan_.slots; }
  // All lanes must ask together.
  __device__ int expert_of(int unit) const {
    return __shfl_sync(kAllLanes, lane_expert, slot_of(unit));
  }

  __device__ Header& header() const { return *reinterpret_cast<Header*>(memory_); }
  __device__ uint32_t ring() const {
    return shared_address(memory_ + sizeof(Header) + warp_index() * plan_.ring_bytes);
  }
  // The unit's 16 row scales, then its 16 biases.
  __device__ float* terms(int unit) const {
    return reinterpret_cast<float*>(memory_ + plan_.terms_offset) + 2 * kBandRows * unit;
  }
  // [pair of rows]. No two of the units and warps that meet have the same sum.
  __device__ float2* share(int unit, int warp, int token) const {
    return reinterpret_cast<float2*>(memory_ + plan_.shares_offset) +
           ((unit + warp) * plan_.tokens + token) * kRowPairs;
  }
  __device__ Bf16* staged_row(int row) const {
    return reinterpret_cast<Bf16*>(memory_ + plan_.rows_offset + row * plan_.row_bytes);
  }

  int units;
  int warp_tiles;
  int lane_expert = 0;  // lane s has that of slot s

 private:
  const Plan& plan_;
  const TiledMatrix& weights_;
  char* memory_;
  int first_unit_;
};

// Walks a warp over its tiles, ahead of its products.
class TileStream {
 public:
  __device__ TileStream(const Block& block, const TiledMatrix& weights)
      : block_(block), weights_(weights), copier_(weights) {
    const int first = warp_index() * block.warp_tiles;
    remaining = min(block.warp_tiles, block.units * weights.steps() - first);
    unit = first / weights.steps();
    step = first % weights.steps();
    seek();
  }

  __device__ void load_next(uint32_t target, int code_bytes) {
    if (remaining > 0) {
      copier_.copy_next(target, code_bytes);
      --remaining;
      if (++step == weights_.steps()) {
        step = 0;
        ++unit;
        seek();
      }
    }
    commit_copies();
  }

  int remaining;
  int unit;
  int step;

 private:
  __device__ void seek() {
    copier_.seek(block_.expert_of(unit) * weights_.bands() + block_.band_of(unit), step);
  }

  const Block& block_;
  const TiledMatrix& weights_;
  TileCopier<true> copier_;
};

// They are needed last, but then a trip to memory would hold everything up.
__device__ void fetch_terms(const Block& block, const TileProduct& product) {
  for (int unit = warp_index(); unit < block.units; unit += kWarps) {
    const int expert = block.expert_of(unit);
    const int row = block.band_of(unit) * kBandRows + lane_index() % kBandRows;
    const bool is_scale = lane_index() < kBandRows;
    const float* source =
        is_scale ? find_row_scale(product.weights, expert, row) : find_bias(product, expert, row);
    float* target = block.terms(unit) + lane_index();
    if (source != nullptr) {
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(target)),
                   "l"(source)
                   : "memory");
    } else {
      *target = is_scale ? 1 : 0;
    }
  }
}

// Each row is staged by this many neighboring warps.
__device__ int row_warps(const Plan& plan) {
  return max(1, kWarps >> (32 - __clz(plan.staged_rows - 1)));
}

// The next three stage a row as one of `threads`, with zeros up to the end of its last step. Those
// with a norm return their share of the sum of its squares.
__device__ void stage_plain(const TileProduct& product, int row, int thread, int threads,
                            Bf16* target) {
  const Bf16* source = row_of<Bf16>(product.input, row);
#pragma unroll 4
  for (int column = 8 * thread; column < product.weights.steps() * kStepColumns;
       column += 8 * threads) {
    vector_at<uint4>(target + column) =
        column < product.input.columns ? __ldcg(&vector_at<uint4>(source + column)) : uint4{};
  }
}

__device__ float stage_scaled(const TileProduct& product, int row, int thread, int threads,
                              Bf16* target) {
  constexpr int kInFlight = 4;
  const float* source = row_of<float>(product.input, row);
  const int end = product.weights.steps() * kStepColumns;
  float squares = 0;
  for (int first = 4 * thread; first < end; first += kInFlight * 4 * threads) {
    float4 values[kInFlight] = {};
    float4 scales[kInFlight] = {};
#pragma unroll
    for (int index = 0; index < kInFlight; ++index) {
      if (const int column = first + index * 4 * threads; column < product.input.columns) {
        values[index] = __ldcg(&vector_at<float4>(source + column));
        scales[index] = __ldg(&vector_at<float4>(product.norm.scale + column));
      }
    }
#pragma unroll
    for (int index = 0; index < kInFlight; ++index) {
      if (const int column = first + index * 4 * threads; column < end) {
        squares += sum_of_squares(values[index]);
        vector_at<uint2>(target + column) = pack_four(values[index] * scales[index]);
      }
    }
  }
  return squares;
}

__device__ float stage_ordered(const TileProduct& product, const int32_t* order, int row,
                               int thread, int threads, Bf16* target) {
  float squares = 0;
#pragma unroll 4
  for (int column = thread; column < product.weights.steps() * kStepColumns; column += threads) {
    float value = 0;
    if (column < product.input.columns) {
      const int input = __ldg(order + column);
      value = product.norm ? row_of<float>(product.input, row)[input]
                           : __bfloat162float(row_of<Bf16>(product.input, row)[input]);
      squares += value * value;
      value *= product.norm ? __ldg(product.norm.scale + input) : 1;
    }
    target[column] = __float2bfloat16(value);
  }
  return squares;
}

__device__ void stage_inputs(const Block& block, const Work& work) {
  const TileProduct& product = work.product;
  const int threads = row_warps(work.plan) * kWarpSize;
  const int thread = threadIdx.x & (threads - 1);
  for (int row = threadIdx.x / threads; row < work.plan.staged_rows; row += kThreads / threads) {
    const int source =
        work.plan.role == Role::kUp ? blockIdx.y : blockIdx.y * work.plan.staged_rows + row;
    const int32_t* orders = product.weights.input_order;
    Bf16* target = block.staged_row(row);
    if (orders == nullptr && !product.norm) {
      stage_plain(product, source, thread, threads, target);
      continue;
    }
    const int expert = __shfl_sync(kAllLanes, block.lane_expert, row);
    const float squares = orders != nullptr
                              ? stage_ordered(product, orders + expert * product.weights.inputs,
                                              source, thread, threads, target)
                              : stage_scaled(product, source, thread, threads, target);
    block.header().squares[warp_index()] = warp_reduce(squares, Sum{});
  }
  __syncthreads();
}

// `position` is the stream as it was before it loaded anything.
template <class Codec>
__device__ void multiply_tiles(const Block& block, const Work& work, TileStream position,
                               TileStream& stream) {
  const Plan& plan = work.plan;
  const TileFormat& format = work.product.weights.format;
  const int tile_bytes = Codec::kCodeBytes + format.scale_bytes();
  const uint32_t ring = block.ring();
  uint32_t tile = ring;
  for (; position.remaining > 0; ++position.unit, position.step = 0) {
    const int steps = min(position.remaining, work.product.weights.steps() - position.step);
    position.remaining -= steps;
    const int row =
        plan.stages_slots ? block.slot_of(position.unit) : min(lane_index() % 8, plan.tokens - 1);
    uint32_t inputs =
        shared_address(block.staged_row(row) + position.step * kStepColumns + lane_index() / 8 * 8);
    float sums[2][4] = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step, inputs += kStepColumns * sizeof(Bf16)) {
      await_oldest(plan.stages);
      __syncwarp();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        HalfTile slices;
        Codec::decode(format, tile, tile + Codec::kCodeBytes, half, slices);
#pragma unroll
        for (int slice = 0; slice < 4; slice += 2) {
          const uint4 values =
              load_fragments(inputs + (4 * half + slice) * kSliceColumns * sizeof(Bf16));
          multiply_add(sums[0], slices[slice], {values.x, values.y});
          multiply_add(sums[1], slices[slice + 1], {values.z, values.w});
        }
      }
      __syncwarp();
      stream.load_next(tile, Codec::kCodeBytes);
      tile = tile + tile_bytes == ring + plan.ring_bytes ? ring : tile + tile_bytes;
    }
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      if (const int token = lane_index() % 4 * 2 + index; token < plan.tokens) {
        block.share(position.unit, warp_index(), token)[lane_index() / 4] = {
            sums[0][index] + sums[1][index], sums[0][2 + index] + sums[1][2 + index]};
      }
    }
  }
}

__device__ float norm_factor(const Block& block, const Work& work, int token) {
  const TileProduct& product = work.product;
  if (!product.norm) {
    return 1;
  }
  const int warps = row_warps(work.plan);
  float squares = 0;
  for (int warp = 0; warp < warps; ++warp) {
    squares += block.header().squares[token * warps + warp];
  }
  return rsqrtf(__fdividef(squares, product.input.columns) + product.norm.epsilon);
}

__device__ float2 unit_values(const Block& block, int steps, int unit, int token, int pair,
                              float factor) {
  float2 sums{};
  for (int warp = unit * steps / block.warp_tiles; warp * block.warp_tiles < (unit + 1) * steps;
       ++warp) {
    const float2 share = block.share(unit, warp, token)[pair];
    sums = {sums.x + share.x, sums.y + share.y};
  }
  const float* terms = block.terms(unit) + 2 * pair;
  return RowTerms{vector_at<float2>(terms), vector_at<float2>(terms + kBandRows)}.apply(
      sums.x * factor, sums.y * factor);
}

__device__ void finish(const Block& block, const Work& work) {
  const auto& [product, routing, plan] = work;
  const int pair = threadIdx.x % kRowPairs;
  for (int index = threadIdx.x / kRowPairs; index * plan.joined_units < block.units * plan.tokens;
       index += kThreads / kRowPairs) {
    const int token = index % plan.tokens;
    const int unit = index / plan.tokens * plan.joined_units;
    const float factor = norm_factor(block, work, token);
    float2 total{};
    for (int slot = 0; slot < plan.joined_units; ++slot) {
      const float2 values =
          unit_values(block, product.weights.steps(), unit + slot, token, pair, factor);
      const float weight = plan.role == Role::kDown ? block.header().slot_weights[slot] : 1;
      total = {total.x + values.x * weight, total.y + values.y * weight};
    }
    const int row =
        plan.role == Role::kUp ? blockIdx.y * plan.slots + block.slot_of(unit) : blockIdx.y + token;
    store_row_pair(product, row * product.output.stride, block.band_of(unit) * kBandRows + 2 * pair,
                   total);
  }
}

__global__ void __launch_bounds__(kThreads, 2) tile_gemv_kernel(const __grid_constant__ Work work) {
  extern __shared__ uint4 memory[];
  const auto& [product, routing, plan] = work;
  const TileFormat& format = product.weights.format;
  Block block(work, memory);

  // The way up has awaited the routing before it lets the way down start, which so reads it early.
  if (plan.role == Role::kUp) {
    await_inputs();
  }
  release_successor();
  float slot_weight = 0;
  if (plan.role != Role::kDense && lane_index() < plan.slots) {
    block.lane_expert = __ldcg(routing.experts + blockIdx.y * plan.slots + lane_index());
    slot_weight = __ldcg(routing.weights + blockIdx.y * plan.slots + lane_index());
  }
  if (product.norm && threadIdx.x == 0 && blockIdx.x == 0) {
    prefetch_to_l2(product.norm.scale, product.input.columns * sizeof(float));
  }
  const TileStream start(block, product.weights);
  TileStream stream = start;
#pragma unroll 1
  for (int stage = 0; stage < plan.stages; ++stage) {
    stream.load_next(block.ring() + stage * format.tile_bytes(), format.code_bytes());
  }
  fetch_terms(block, product);
  if (warp_index() == 0) {
    block.header().slot_weights[lane_index()] = slot_weight;
  }

  await_inputs();
  stage_inputs(block, work);
  with_codec(format,
             [&]<class Codec>(Codec) { multiply_tiles<Codec>(block, work, start, stream); });
  commit_copies();
  await_copies<0>();
  __syncthreads();
  finish(block, work);
}

// It has no stages if the rows leave no room for a useful ring.
Plan make_plan(const Queue& queue, const TiledMatrix& weights, Role role, int tokens, int slots) {
  const bool dense = role == Role::kDense;
  Plan plan{.role = role,
            .slots = slots,
            .joined_units = role == Role::kDown ? slots : 1,
            .tokens = dense ? tokens : 1};
  plan.stages_slots = role == Role::kDown || (!dense && weights.input_order != nullptr);
  plan.staged_rows = plan.stages_slots ? slots : plan.tokens;
  // Neighboring rows start in different banks.
  plan.row_bytes = weights.steps() * kStepColumns * static_cast<int>(sizeof(Bf16)) + 16;
  const int runs = weights.bands() * slots / plan.joined_units;
  const int blocks = std::clamp(queue.multiprocessors / (dense ? 1 : tokens), 1, runs);
  const int units = ceil_div(runs, blocks) * plan.joined_units;
  const int terms_bytes = units * 2 * kBandRows * sizeof(float);
  const int shares_bytes = (units + kWarps) * plan.tokens * kRowPairs * sizeof(float2);
  const int other_bytes =
      sizeof(Header) + terms_bytes + shares_bytes + plan.staged_rows * plan.row_bytes;

  const int stage_bytes = kWarps * weights.format.tile_bytes();
  const int wanted = std::min(ceil_div(units * weights.steps(), kWarps), kMaxCopyStages);
  const int least = std::min(wanted, weights.format.has_nibbles() ? 3 : 2);
  const int most = (queue.max_shared_bytes - other_bytes) / stage_bytes;
  // For one or two tokens, a deeper ring than half a multiprocessor holds is slower.
  const int budget =
      plan.tokens <= 2 ? queue.max_shared_bytes / 2 - 1024 : queue.max_shared_bytes * 7 / 8;
  const int preferred = std::clamp((budget - other_bytes) / stage_bytes, least, wanted);
  plan.stages = most < least ? 0 : std::min(most, preferred);
  plan.ring_bytes = plan.stages * weights.format.tile_bytes();
  plan.terms_offset = sizeof(Header) + kWarps * plan.ring_bytes;
  plan.shares_offset = plan.terms_offset + terms_bytes;
  plan.rows_offset = plan.shares_offset + shares_bytes;
  // Over half keeps two blocks off one multiprocessor, where all others would wait for them.
  plan.grid = {dim3(blocks, dense ? 1 : tokens), kThreads,
               std::max(other_bytes + plan.stages * stage_bytes, queue.max_shared_bytes / 2)};
  return plan;
}

void run(const Queue& queue, const TileProduct& product, Role role, int tokens, Routing routing,
         int slots) {
  const Plan plan = make_plan(queue, product.weights, role, tokens, slots);
  SAPWOOD_CHECK(plan.stages > 0);
  launch(queue, tile_gemv_kernel, plan.grid, {product, routing, plan});
}

}  // namespace

bool tile_gemv_fits(const Queue& queue, const TiledMatrix& weights, int rows) {
  return rows <= kMaxTokens && make_plan(queue, weights, Role::kDense, rows, 1).stages > 0;
}

void tile_gemv(const Queue& queue, const TileProduct& product) {
  run(queue, product, Role::kDense, product.input.rows, {}, 1);
}

bool tile_gemv_fits(const Queue& queue, const TiledMatrix& up, const TiledMatrix& down, int tokens,
                    int slots) {
  return tokens <= queue.multiprocessors &&
         make_plan(queue, up, Role::kUp, tokens, slots).stages > 0 &&
         make_plan(queue, down, Role::kDown, tokens, slots).stages > 0;
}

void tile_gemv(const Queue& queue, const TileProduct& up, const TileProduct& down, Routing routing,
               int slots) {
  run(queue, up, Role::kUp, up.input.rows, routing, slots);
  run(queue, down, Role::kDown, up.input.rows, routing, slots);
}

}  // namespace sapwood::cuda
