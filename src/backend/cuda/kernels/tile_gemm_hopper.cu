// Products of bfloat16 inputs with tiles on Hopper, dense or grouped. Bound by memory up to about
// 32 rows of nibbles or 100 of bytes, and by the tensor cores beyond.
//
// Work: persistent blocks take items of up to 128 rows by 16 bands. The weights are the operand
// that comes from registers, so the instruction's width follows the rows in steps of 16, and
// nothing decoded is ever stored. Each of 16 warps decodes a band. While one warpgroup decodes, the
// other three keep the tensor cores busy.
//
// Memory: two threads feed a ring through the copy engine, one with weights and one with inputs.
// For a dense product, the first starts while the kernel ahead is still running.
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/tile_gemm_hopper.cuh"

// Other GPUs get an empty kernel, which leaves some member functions unused.
#pragma nv_diag_suppress declared_but_not_referenced

namespace sapwood::cuda {
namespace {

constexpr int kBands = kLargestHopperWork.tile_bands;
constexpr int kConsumers = kBands * kWarpSize;
constexpr int kProducers = 2;
constexpr int kRowBytes = sizeof(Panel<1>);

// Few rows need few registers, which leaves room for the small kernels before and after.
constexpr int kFewRows = 32;
constexpr int kManyRows = kLargestHopperWork.tile_rows;

// A stage is two panels of the input, the codes of all bands, and their scales.
struct Problem : MappedProduct {
  int box_rows;  // of the input
  int panel_bytes;
  int codes_offset;
  int scales_offset;
  PipelineShape pipeline;

  __device__ int count_items(int row_tiles) const {
    return row_tiles * work.column_tiles(product.weights) * work.splits;
  }
};

#ifdef SAPWOOD_HOPPER

__device__ void copy_inputs(const Problem& problem, const TileItem& item, Pipeline& pipeline) {
  const int bytes = 2 * round_up(item.rows, problem.box_rows) * kRowBytes;
#pragma unroll 1
  for (int step = item.first_step; step < item.end_step; ++step, pipeline.advance()) {
    char* stage = pipeline.await_empty(bytes);
#pragma unroll 1
    for (int row = 0; row < item.rows; row += problem.box_rows) {
      for (int half = 0; half < 2; ++half) {
        copy_box(stage + half * problem.panel_bytes + row * kRowBytes, problem.input_map,
                 item.first_row + row, step * kStepColumns + half * kPanelColumns,
                 pipeline.filled());
      }
    }
  }
}

__device__ void produce(const Problem& problem, Pipeline& pipeline, bool weights) {
  if (!weights || problem.work.tiles != nullptr) {
    await_inputs();
  }
  const int row_tiles = count_row_tiles(problem.product, problem.work);
  for (int index = blockIdx.x; index < problem.count_items(row_tiles); index += gridDim.x) {
    const TileItem item = find_item(problem.product, problem.work, row_tiles, index);
    weights ? copy_tiles(problem, item, kBands, problem.codes_offset, pipeline)
            : copy_inputs(problem, item, pipeline);
  }
}

// The operands of `a` and `b` come first, so that their numbers are the same for every width.
// clang-format off
#define SAPWOOD_TO_16 "%5, %6, %7, %8, %9, %10, %11, %12"
#define SAPWOOD_TO_32 SAPWOOD_TO_16 ", %13, %14, %15, %16, %17, %18, %19, %20"
#define SAPWOOD_TO_48 SAPWOOD_TO_32 ", %21, %22, %23, %24, %25, %26, %27, %28"
#define SAPWOOD_TO_64 SAPWOOD_TO_48 ", %29, %30, %31, %32, %33, %34, %35, %36"
#define SAPWOOD_TO_96 SAPWOOD_TO_64 ", %37, %38, %39, %40, %41, %42, %43, %44, " \
  "%45, %46, %47, %48, %49, %50, %51, %52"
#define SAPWOOD_TO_128 SAPWOOD_TO_96 ", %53, %54, %55, %56, %57, %58, %59, %60, " \
  "%61, %62, %63, %64, %65, %66, %67, %68"
#define SAPWOOD_SUMS_8(i) SAPWOOD_SUMS_4(i), SAPWOOD_SUMS_4(i + 1)
#define SAPWOOD_MULTIPLY(width, ...) \
  if constexpr (kWidth == width) { \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32.bf16.bf16" \
                 " {" SAPWOOD_TO_##width "}, {%0, %1, %2, %3}, %4, 1, 1, 1, 0;" \
                 : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w), "+l"(b), __VA_ARGS__); \
  }

// sums[64, kWidth] += a[64, 16] * b[kWidth, 16]^T
template <int kWidth, int kFragments>
__device__ inline void multiply_slice(float (&sums)[kFragments][4], uint4& a, uint64_t b) {
  SAPWOOD_MULTIPLY(16, SAPWOOD_SUMS_8(0))
  SAPWOOD_MULTIPLY(32, SAPWOOD_SUMS_8(0), SAPWOOD_SUMS_8(2))
  SAPWOOD_MULTIPLY(48, SAPWOOD_SUMS_8(0), SAPWOOD_SUMS_8(2), SAPWOOD_SUMS_8(4))
  SAPWOOD_MULTIPLY(64, SAPWOOD_SUMS_32(0))
  SAPWOOD_MULTIPLY(96, SAPWOOD_SUMS_32(0), SAPWOOD_SUMS_8(8), SAPWOOD_SUMS_8(10))
  SAPWOOD_MULTIPLY(128, SAPWOOD_SUMS_32(0), SAPWOOD_SUMS_32(8))
}
// clang-format on

// At the least width that covers the rows. Sums of rows beyond them may be anything.
template <int kWidth = 16, int kFragments>
__device__ __forceinline__ void multiply_half(float (&sums)[kFragments][4], HalfTile& slices,
                                              uint64_t inputs, int rows) {
  if constexpr (kWidth < 8 * kFragments) {
    if (rows > kWidth) {
      multiply_half<kWidth + (kWidth < 64 ? 16 : 32)>(sums, slices, inputs, rows);
      return;
    }
  }
  begin_products();
#pragma unroll
  for (int slice = 0; slice < 4; ++slice) {
    multiply_slice<kWidth>(sums, slices[slice], inputs + slice * kNextColumns);
  }
  commit_products();
}

template <class Codec, int kFragments>
__device__ __forceinline__ void sum_tiles(const Problem& problem, Pipeline& pipeline, int steps,
                                          int rows, float (&sums)[kFragments][4]) {
  const TileFormat& format = problem.product.weights.format;
  const int codes = problem.codes_offset + warp_index() * Codec::kCodeBytes;
  const int scales = problem.scales_offset + warp_index() * format.scale_bytes();
  const auto decode = [&](const char* stage, int half, HalfTile& slices) {
    Codec::decode(format, shared_address(stage) + codes, shared_address(stage) + scales, half,
                  slices);
  };
  // With registers to spare, a step waits for the tensor cores only once.
  constexpr bool kWholeTiles = kFragments <= kFewRows / 8;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const char* stage = pipeline.await_full();
    HalfTile halves[2];
    decode(stage, 0, halves[0]);
    if constexpr (kWholeTiles) {
      decode(stage, 1, halves[1]);
    }
    multiply_half(sums, halves[0], describe_operand(stage), rows);
    if constexpr (!kWholeTiles) {
      await_products<0>();
      decode(stage, 1, halves[1]);
    }
    multiply_half(sums, halves[1], describe_operand(stage + problem.panel_bytes), rows);
    await_products<0>();
    pipeline.release(pipeline.advance());
  }
  pin(sums);
}

template <int kRows>
__device__ __forceinline__ void consume(const Problem& problem, Pipeline& pipeline) {
  const TileProduct& product = problem.product;
  await_inputs();
  const int row_tiles = __shfl_sync(kAllLanes, count_row_tiles(product, problem.work), 0);
  for (int index = blockIdx.x; index < problem.count_items(row_tiles); index += gridDim.x) {
    const TileItem item = find_item(product, problem.work, row_tiles, index);
    const int steps = item.end_step - item.first_step;
    if (item.first_band + 4 * warpgroup_index() >= product.weights.bands()) {
      pipeline.sit_out(steps);
      continue;
    }
    const int row = (item.first_band + warp_index()) * kBandRows + lane_index() / 4 * 2;
    prefetch_terms(product, item.expert, row + lane_index() % 2);
    const int rows = __shfl_sync(kAllLanes, item.rows, 0);
    float sums[kRows / 8][4] = {};
    with_codec(product.weights.format,
               [&]<class Codec>(Codec) { sum_tiles<Codec>(problem, pipeline, steps, rows, sums); });
    finish_band(product, item, row, sums);
  }
}

#endif

// The producers come last. With many rows they are a warpgroup, in order to give up their
// registers.
template <int kRows>
__global__ void __maxnreg__(kRows == kFewRows ? 88 : 96)
    hopper_tile_gemm_kernel(const __grid_constant__ Problem problem) {
#ifdef SAPWOOD_HOPPER
  extern __shared__ __align__(kPanelAlignment) uint4 memory[];
  Pipeline pipeline(memory, problem.pipeline, false);
  pipeline.open(kBands, kProducers);
  release_successor();
  if (warpgroup_index() == kConsumers / kWarpgroupSize) {
    if constexpr (kRows == kManyRows) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    }
    if (const int producer = __shfl_sync(kAllLanes, warp_index() - kBands, 0);
        producer < kProducers && is_elected()) {
      produce(problem, pipeline, producer == 0);
    }
  } else {
    if constexpr (kRows == kManyRows) {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 112;");
    }
    consume<kRows>(problem, pipeline);
  }
#endif
}

}  // namespace

void hopper_tile_gemm(const Queue& queue, const TileProduct& product, const TileWork& work) {
  SAPWOOD_CHECK(work.tile_bands == kBands && work.tile_rows <= kManyRows);
  const TileFormat& format = product.weights.format;
  // An expert's tile may be nearly empty, so it is copied in pieces.
  const int box_rows = work.tiles == nullptr ? work.tile_rows : work.tile_rows > 64 ? 32 : 16;
  Problem problem{{product, work, box_rows, kBands}, box_rows};
  problem.panel_bytes = round_up(work.tile_rows, work.tile_rows > 64 ? 32 : 16) * kRowBytes;
  problem.codes_offset = 2 * problem.panel_bytes;
  problem.scales_offset = problem.codes_offset + kBands * format.code_bytes();
  // What is left over lets the small kernels in.
  problem.pipeline = PipelineShape::fit(queue.max_shared_bytes - 4096,
                                        problem.scales_offset + kBands * format.scale_bytes());
  const bool few = work.tile_rows <= kFewRows;
  const Grid grid{dim3(std::min(work.max_items(product), queue.multiprocessors)),
                  kConsumers + (few ? kProducers * kWarpSize : kWarpgroupSize),
                  problem.pipeline.bytes()};
  launch(queue, few ? hopper_tile_gemm_kernel<kFewRows> : hopper_tile_gemm_kernel<kManyRows>, grid,
         problem);
}

}  // namespace sapwood::cuda
