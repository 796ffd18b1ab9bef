// Flash attention within long segments, on Hopper. Bound by the tensor cores.
//
// Work: a block takes one head of 192 queries of a segment, 64 for each of three warpgroups,
// through tiles of 128 keys. A warpgroup waits for each of its products, and the other two keep the
// tensor cores busy during its softmax.
//
// Memory: queries stay in registers, which spares shared memory a third of its reads. One thread
// also feeds rings of keys and values through the copy engine, a tile ahead. A segment's last tile
// runs on into the next segment, whose keys get no weight.
#include "backend/cuda/kernels/encoder.h"
#include "backend/cuda/kernels/hopper.cuh"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/segment_strip.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kWarps = 12;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kTileQueries = kWarps * kStripQueries;
constexpr int kTileKeys = 128;
constexpr int kLargestHeadSize = 80;      // that leaves the queries room in the registers
constexpr int kLeastSegmentTokens = 384;  // on average

template <int kHeadSize>
struct Shared {
  static constexpr int kPanels = ceil_div(kHeadSize, kPanelColumns);
  using Heads = Ring<Panel<kTileKeys>[kPanels], 3>;

  Heads keys;
  Heads values;
};

#ifdef SAPWOOD_HOPPER

// scores[64, 128] = queries[64, 16] * keys[128, 16]^T, plus the old scores if `keep`.
__device__ void multiply_keys(float (&sums)[kTileKeys / 8][4], uint4 a, uint64_t b, bool keep) {
  asm volatile(
      "{ .reg .pred keep; setp.ne.b32 keep, %69, 0;"
      "  wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16"
      "  {" SAPWOOD_NAMES_64 "}, {%64, %65, %66, %67}, %68, keep, 1, 1, 0; }"
      : SAPWOOD_SUMS_32(0), SAPWOOD_SUMS_32(8)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(static_cast<int>(keep)));
}

// As `multiply_registers`, also for 80 columns.
template <int kCount>
__device__ void multiply_values(float (&sums)[kCount][4], uint4 a, uint64_t b) {
  if constexpr (kCount == 10) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n80k16.f32.bf16.bf16"
        " {" SAPWOOD_NAMES_32
        ", %32, %33, %34, %35, %36, %37, %38, %39},"
        " {%40, %41, %42, %43}, %44, 1, 1, 1, 1;"
        : SAPWOOD_SUMS_32(0), SAPWOOD_SUMS_4(8), SAPWOOD_SUMS_4(9)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
  } else {
    multiply_registers(sums, a, b);
  }
}

template <int kHeadSize>
__device__ void copy_heads(typename Shared<kHeadSize>::Heads& ring, int use, const CUtensorMap& map,
                           int head, int row) {
  auto& panels = ring.await_empty(use);
  ring.fill_of(use).arrive_expecting(sizeof(panels));
#pragma unroll
  for (int panel = 0; panel < Shared<kHeadSize>::kPanels; ++panel) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(&panels[panel])),
        "l"(&map), "r"(panel * kPanelColumns), "r"(head), "r"(row),
        "r"(shared_address(&ring.fill_of(use)))
        : "memory");
  }
}

// 16 dimensions of a warp's queries, as the left operand of a product.
__device__ uint4 load_queries(const Tensor& qkv, int head_size, int first, int end, int step) {
  const auto pair = [&](int row_offset, int dimension_offset) {
    const int row = first + lane_index() / 4 + row_offset;
    const int dimension = 16 * step + lane_index() % 4 * 2 + dimension_offset;
    return row < end && dimension < head_size
               ? vector_at<uint32_t>(row_of<Bf16>(qkv, row) + blockIdx.y * head_size + dimension)
               : 0;
  };
  return {pair(0, 0), pair(8, 0), pair(0, 8), pair(8, 8)};
}

template <int kHeadSize>
__device__ void attend_tile(const EncoderSpec& spec, const SegmentAttentionArguments& arguments,
                            const CUtensorMap& map, const SegmentTile& tile,
                            Shared<kHeadSize>& shared) {
  constexpr int kPanelBytes = sizeof(Panel<kTileKeys>);
  const auto fetch = [&](int use) {
    if (const int row = tile.begin + use * kTileKeys; threadIdx.x == 0 && row < tile.end) {
      copy_heads<kHeadSize>(shared.keys, use, map, spec.heads + blockIdx.y, row);
      copy_heads<kHeadSize>(shared.values, use, map, 2 * spec.heads + blockIdx.y, row);
    }
    __syncwarp();
  };
  fetch(0);
  const int first_query = tile.first_query + kStripQueries * warp_index();
  uint4 queries[kHeadSize / 16];
#pragma unroll
  for (int step = 0; step < kHeadSize / 16; ++step) {
    queries[step] = load_queries(arguments.qkv, spec.head_size, first_query, tile.end, step);
  }
  const auto release = [](Barrier& drained) {
    if (lane_index() == 0) {
      drained.arrive();
    }
  };
  Strip<kHeadSize, kTileKeys> strip{};
  for (int use = 0, left = tile.end - tile.begin; left > 0; ++use, left -= kTileKeys) {
    fetch(use + 1);
    const uint64_t keys = describe_operand(shared.keys.await_full(use));
    begin_products();
#pragma unroll
    for (int step = 0; step < kHeadSize / 16; ++step) {
      const int offset = step / 4 * kPanelBytes / 16 + step % 4 * kNextColumns;
      multiply_keys(strip.scores, queries[step], keys + offset, step > 0);
    }
    commit_products();
    await_products<0>();
    pin(strip.scores);
    release(shared.keys.drain_of(use));

    strip.weigh(spec.scale * kLog2E, left);
    uint4 weights[kTileKeys / 16];
#pragma unroll
    for (int step = 0; step < kTileKeys / 16; ++step) {
      weights[step] = strip.weights(step);
    }
    const uint64_t values = describe_operand(shared.values.await_full(use), kPanelBytes);
    pin(strip.outputs);
    begin_products();
#pragma unroll
    for (int step = 0; step < kTileKeys / 16; ++step) {
      multiply_values(strip.outputs, weights[step], values + step * kNextRows);
    }
    commit_products();
    await_products<0>();
    pin(strip.outputs);
    release(shared.values.drain_of(use));
  }
  strip.store(arguments.output, blockIdx.y * spec.head_size, spec.head_size, first_query, tile.end);
}

#endif

template <int kHeadSize>
__global__ void __launch_bounds__(kThreads, 1)
    hopper_segment_kernel(EncoderSpec spec,
                          const __grid_constant__ SegmentAttentionArguments arguments,
                          const __grid_constant__ CUtensorMap map) {
#ifdef SAPWOOD_HOPPER
  extern __shared__ __align__(kPanelAlignment) uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<kHeadSize>*>(memory);
  if (threadIdx.x == 0) {
    shared.keys.reset(kWarps);
    shared.values.reset(kWarps);
  }
  __syncthreads();
  take_turn();
  const SegmentTile tile = find_segment_tile(arguments.segments, kTileQueries, blockIdx.x);
  if (tile.first_query < tile.end) {
    attend_tile(spec, arguments, map, tile, shared);
  }
#endif
}

template <int kHeadSize>
void attend(const Queue& queue, const EncoderSpec& spec,
            const SegmentAttentionArguments& arguments) {
  const int tiles = arguments.qkv.rows / kTileQueries + arguments.segments.count;
  const Grid grid{.blocks = dim3(tiles, spec.heads),
                  .threads = kThreads,
                  .shared_bytes = sizeof(Shared<kHeadSize>),
                  .shares_multiprocessor = false};
  launch(queue, hopper_segment_kernel<kHeadSize>, grid, spec, arguments,
         make_head_map(arguments.qkv, spec.head_size, kTileKeys));
}

}  // namespace

bool hopper_segments_win(const Queue& queue, const EncoderSpec& spec,
                         const SegmentAttentionArguments& arguments) {
  return queue.generation == 9 && spec.head_size >= kPanelColumns &&
         spec.head_size <= kLargestHeadSize &&
         arguments.qkv.rows >= kLeastSegmentTokens * arguments.segments.count;
}

void attend_segments_hopper(const Queue& queue, const EncoderSpec& spec,
                            const SegmentAttentionArguments& arguments) {
  const auto kernel = spec.head_size == 64 ? attend<64> : attend<kLargestHeadSize>;
  kernel(queue, spec, arguments);
}

}  // namespace sapwood::cuda
