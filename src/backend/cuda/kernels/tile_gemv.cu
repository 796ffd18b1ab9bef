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

constexpr int kMultiprocessorRegisters = 64 * 1024;
constexpr int kMaxTokens = 8;
constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kLoneRegisters = 56;
constexpr int kIdleThreads = 4 * kWarpSize;
static_assert((kThreads + kIdleThreads) * kLoneRegisters > kMultiprocessorRegisters / 2 &&
              (2 * kThreads + kIdleThreads) * kLoneRegisters <= kMultiprocessorRegisters);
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
  int steps;
  int least_runs;     // of `joined_units`, in a block
  int fuller_blocks;  // that have one more
  int stages;
  int ring_bytes;  // of one warp
  int terms_offset;
  int shares_offset;
  int rows_offset;
  bool has_order;
  Grid grid;

  constexpr int used_bytes() const { return rows_offset + staged_rows * row_bytes; }
  constexpr bool is_lone() const { return role == Role::kDense && tokens == 1 && !has_order; }

  // The same plan, with what `is_lone` implies in plain view of the compiler.
  __device__ Plan as_lone() const {
    Plan plan = *this;
    plan.role = Role::kDense;
    plan.slots = plan.joined_units = plan.tokens = plan.staged_rows = 1;
    plan.stages_slots = plan.has_order = false;
    return plan;
  }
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
  __device__ Block(const Plan& given, void* memory)
      : plan(given), memory_(static_cast<char*>(memory)) {
    const int index = blockIdx.x;
    first_unit_ = (index * plan.least_runs + min(index, plan.fuller_blocks)) * plan.joined_units;
    units = (plan.least_runs + (index < plan.fuller_blocks ? 1 : 0)) * plan.joined_units;
    warp_tiles = (units * plan.steps + kWarps - 1U) / kWarps;
  }

  __device__ int slot_of(int unit) const { return (first_unit_ + unit) % plan.slots; }
  __device__ int band_of(int unit) const { return (first_unit_ + unit) / plan.slots; }
  // All lanes must ask together.
  __device__ int expert_of(int unit) const {
    return plan.role == Role::kDense ? 0 : __shfl_sync(kAllLanes, lane_expert, slot_of(unit));
  }

  __device__ Header& header() const { return *reinterpret_cast<Header*>(memory_); }
  __device__ uint32_t ring() const {
    return shared_address(memory_ + sizeof(Header) + warp_index() * plan.ring_bytes);
  }
  // The unit's 16 row scales, then its 16 biases.
  __device__ float* terms(int unit) const {
    return reinterpret_cast<float*>(memory_ + plan.terms_offset) + 2 * kBandRows * unit;
  }
  // [pair of rows]. No two of the units and warps that meet have the same sum.
  __device__ float2* share(int unit, int warp, int token) const {
    return reinterpret_cast<float2*>(memory_ + plan.shares_offset) +
           ((unit + warp) * plan.tokens + token) * kRowPairs;
  }
  __device__ Bf16* staged_row(int row) const {
    return reinterpret_cast<Bf16*>(memory_ + plan.rows_offset + row * plan.row_bytes);
  }

  const Plan& plan;
  int units;
  int warp_tiles;
  int lane_expert = 0;  // lane s has that of slot s

 private:
  char* memory_;
  int first_unit_;
};

// Walks a warp over its tiles, ahead of its products.
class TileStream {
 public:
  __device__ TileStream(const Block& block, const TiledMatrix& weights)
      : block_(block), weights_(weights), copier_(weights) {
    const int first = warp_index() * block.warp_tiles;
    remaining = min(block.warp_tiles, block.units * block.plan.steps - first);
    unit = divide_small(first, block.plan.steps);
    step = first - unit * block.plan.steps;
    seek();
  }

  __device__ void load_next(uint32_t target, int code_bytes) {
    if (remaining > 0) {
      copier_.copy_next(target, code_bytes);
      --remaining;
      // The bands of a dense product are adjacent.
      if (block_.plan.role != Role::kDense && ++step == block_.plan.steps) {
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
#pragma unroll 1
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
  return plan.staged_rows == 1 ? kWarps : max(1, kWarps >> (32 - __clz(plan.staged_rows - 1)));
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

template <int kInFlight>
__device__ float stage_scaled(const TileProduct& product, int row, int thread, int threads,
                              Bf16* target) {
  const float* source = row_of<float>(product.input, row);
  const int end = product.weights.steps() * kStepColumns;
  float squares = 0;
#pragma unroll 1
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

template <int kInFlight>
__device__ void stage_inputs(const Block& block, const TileProduct& product) {
  const int threads = row_warps(block.plan) * kWarpSize;
  const int thread = threadIdx.x & (threads - 1);
#pragma unroll 1
  for (int row = threadIdx.x / threads; row < block.plan.staged_rows; row += kThreads / threads) {
    const int source =
        block.plan.role == Role::kUp ? blockIdx.y : blockIdx.y * block.plan.staged_rows + row;
    const int32_t* orders = block.plan.has_order ? product.weights.input_order : nullptr;
    Bf16* target = block.staged_row(row);
    if (orders == nullptr && !product.norm) {
      stage_plain(product, source, thread, threads, target);
      continue;
    }
    const int expert = __shfl_sync(kAllLanes, block.lane_expert, row);
    const float squares = orders != nullptr
                              ? stage_ordered(product, orders + expert * product.weights.inputs,
                                              source, thread, threads, target)
                              : stage_scaled<kInFlight>(product, source, thread, threads, target);
    block.header().squares[warp_index()] = warp_reduce(squares, Sum{});
  }
  __syncthreads();
}

// `position` is the stream as it was before it loaded anything.
template <class Codec>
__device__ void multiply_tiles(const Block& block, const TileFormat& format, TileStream position,
                               TileStream& stream) {
  const Plan& plan = block.plan;
  const int tile_bytes = Codec::kCodeBytes + format.scale_bytes();
  const uint32_t ring = block.ring();
  uint32_t tile = ring;
  for (; position.remaining > 0; ++position.unit, position.step = 0) {
    const int steps = min(position.remaining, plan.steps - position.step);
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

__device__ float norm_factor(const Block& block, const TileProduct& product, int token) {
  if (!product.norm) {
    return 1;
  }
  const int warps = row_warps(block.plan);
  float squares = 0;
  for (int warp = 0; warp < warps; ++warp) {
    squares += block.header().squares[token * warps + warp];
  }
  return rsqrtf(__fdividef(squares, product.input.columns) + product.norm.epsilon);
}

__device__ float2 unit_values(const Block& block, int unit, int token, int pair, float factor) {
  const int steps = block.plan.steps;
  float2 sums{};
#pragma unroll 4
  for (int warp = divide_small(unit * steps, block.warp_tiles);
       warp * block.warp_tiles < (unit + 1) * steps; ++warp) {
    const float2 share = block.share(unit, warp, token)[pair];
    sums = {sums.x + share.x, sums.y + share.y};
  }
  const float* terms = block.terms(unit) + 2 * pair;
  return RowTerms{vector_at<float2>(terms), vector_at<float2>(terms + kBandRows)}.apply(
      sums.x * factor, sums.y * factor);
}

__device__ void finish(const Block& block, const TileProduct& product) {
  const Plan& plan = block.plan;
  const int pair = threadIdx.x % kRowPairs;
#pragma unroll 1
  for (int index = threadIdx.x / kRowPairs; index * plan.joined_units < block.units * plan.tokens;
       index += kThreads / kRowPairs) {
    const int token = index % plan.tokens;
    const int unit = index / plan.tokens * plan.joined_units;
    const float factor = norm_factor(block, product, token);
    float2 total{};
    for (int slot = 0; slot < plan.joined_units; ++slot) {
      const float2 values = unit_values(block, unit + slot, token, pair, factor);
      const float weight = plan.role == Role::kDown ? block.header().slot_weights[slot] : 1;
      total = {total.x + values.x * weight, total.y + values.y * weight};
    }
    const int row =
        plan.role == Role::kUp ? blockIdx.y * plan.slots + block.slot_of(unit) : blockIdx.y + token;
    store_row_pair(product, row * product.output.stride, block.band_of(unit) * kBandRows + 2 * pair,
                   total);
  }
}

// One dense row is the commonest case and the briefest, so it has a kernel with nothing else in it.
template <class Codec, bool kIsLone>
__global__ void __maxnreg__(kIsLone ? kLoneRegisters : 64)
    tile_gemv_kernel(const __grid_constant__ Work work) {
  extern __shared__ uint4 memory[];
  const auto& [product, routing, given] = work;
  const Plan plan = kIsLone ? given.as_lone() : given;
  const TileFormat& format = product.weights.format;
  Block block(plan, memory);

  // The way up has awaited the routing before it lets the way down start, which so reads it early.
  if (plan.role == Role::kUp) {
    await_inputs();
  }
  release_successor();
  if (kIsLone && threadIdx.x >= kThreads) {  // idle warps stay, to hold their registers
    __syncthreads();
    __syncthreads();
    return;
  }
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
    stream.load_next(block.ring() + stage * (Codec::kCodeBytes + format.scale_bytes()),
                     Codec::kCodeBytes);
  }
  fetch_terms(block, product);
  if (plan.role == Role::kDown && warp_index() == 0) {
    block.header().slot_weights[lane_index()] = slot_weight;
  }

  await_inputs();
  stage_inputs<kIsLone ? 2 : 4>(block, product);
  multiply_tiles<Codec>(block, format, start, stream);
  commit_copies();
  await_copies<0>();
  __syncthreads();
  finish(block, product);
}

// Products of nibbles are so brief that the next should be in place while one runs. Yet two blocks
// of one product must not share a multiprocessor. So those that follow a norm take more than half
// of its shared memory, and the others more than half of its registers, by means of idle warps.
bool takes_turns(const Queue& queue, const TileFormat& format, const Plan& plan) {
  return queue.generation >= 9 && plan.is_lone() && format.has_nibbles();
}

// For one or two tokens, a deeper ring than half a multiprocessor holds is slower, except for one
// row of bytes.
int ring_budget(const Queue& queue, const TileFormat& format, const Plan& plan) {
  const bool is_deep = plan.tokens > 2 || (plan.is_lone() && !format.has_nibbles());
  return is_deep ? queue.max_shared_bytes * 7 / 8 : queue.max_shared_bytes / 2 - 1024;
}

// It has no stages if the rows leave no room for a useful ring.
Plan make_plan(const Queue& queue, const TiledMatrix& weights, Role role, int tokens, int slots) {
  const bool dense = role == Role::kDense;
  Plan plan{.role = role,
            .slots = slots,
            .joined_units = role == Role::kDown ? slots : 1,
            .tokens = dense ? tokens : 1};
  plan.steps = weights.steps();
  plan.has_order = weights.input_order != nullptr;
  plan.stages_slots = role == Role::kDown || (!dense && plan.has_order);
  plan.staged_rows = plan.stages_slots ? slots : plan.tokens;
  // Neighboring rows start in different banks.
  plan.row_bytes = weights.steps() * kStepColumns * static_cast<int>(sizeof(Bf16)) + 16;
  const int runs = weights.bands() * slots / plan.joined_units;
  const int blocks = std::clamp(queue.multiprocessors / (dense ? 1 : tokens), 1, runs);
  plan.least_runs = runs / blocks;
  plan.fuller_blocks = runs % blocks;
  const int units = ceil_div(runs, blocks) * plan.joined_units;
  const int terms_bytes = units * 2 * kBandRows * sizeof(float);
  const int shares_bytes = (units + kWarps) * plan.tokens * kRowPairs * sizeof(float2);
  const int other_bytes =
      sizeof(Header) + terms_bytes + shares_bytes + plan.staged_rows * plan.row_bytes;

  const int stage_bytes = kWarps * weights.format.tile_bytes();
  const int wanted = std::min(ceil_div(units * weights.steps(), kWarps), kMaxCopyStages);
  const int least = std::min(wanted, weights.format.has_nibbles() ? 3 : 2);
  const int most = (queue.max_shared_bytes - other_bytes) / stage_bytes;
  const int budget = ring_budget(queue, weights.format, plan);
  const int preferred = std::clamp((budget - other_bytes) / stage_bytes, least, wanted);
  plan.stages = most < least ? 0 : std::min(most, preferred);
  plan.ring_bytes = plan.stages * weights.format.tile_bytes();
  plan.terms_offset = sizeof(Header) + kWarps * plan.ring_bytes;
  plan.shares_offset = plan.terms_offset + terms_bytes;
  plan.rows_offset = plan.shares_offset + shares_bytes;
  // Over half keeps two blocks off one multiprocessor, where all others would wait for them.
  plan.grid = {dim3(blocks, dense ? 1 : tokens), kThreads,
               std::max(plan.used_bytes(), queue.max_shared_bytes / 2)};
  return plan;
}

void run(const Queue& queue, const TileProduct& product, Role role, int tokens, Routing routing,
         int slots) {
  const Plan plan = make_plan(queue, product.weights, role, tokens, slots);
  SAPWOOD_CHECK(plan.stages > 0);
  const Grid grid = takes_turns(queue, product.weights.format, plan) && !product.norm
                        ? Grid{plan.grid.blocks, kThreads + kIdleThreads, plan.used_bytes()}
                        : plan.grid;
  with_codec(product.weights.format, [&]<class Codec>(Codec) {
    launch(queue, plan.is_lone() ? tile_gemv_kernel<Codec, true> : tile_gemv_kernel<Codec, false>,
           grid, {product, routing, plan});
  });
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
