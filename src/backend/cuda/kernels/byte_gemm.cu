// Products of E4M3 or 8-bit integer tiles with inputs of the same type on Hopper, dense or grouped.
// Bound by the tensor cores, at twice their rate for bfloat16.
//
// Work: persistent blocks take items of up to 128 rows by one or two spans of 8 bands. Each of two
// warpgroups has 64 of the rows. The tensor cores sum E4M3 products with few bits, so they sum only
// one step of one span. That is scaled and added in float32 while the other warpgroup multiplies.
// Where the weights have only row scales, wide items instead sum 8 steps in place before that.
//
// Memory: three threads feed a ring through the copy engine: with weights, inputs and scales. The
// two blocks of a cluster have the same weights, and each fetches half of them for both.
#include "backend/cuda/kernels/gemm_hopper.cuh"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/tile_maps.h"
#include "backend/cuda/kernels/tile_product.cuh"

// Other GPUs get an empty kernel, which leaves some member functions unused.
#pragma nv_diag_suppress declared_but_not_referenced

namespace sapwood::cuda {
namespace {

constexpr int kThreads = 3 * kWarpgroupSize;
constexpr int kProducers = 3;
constexpr int kBlockRows = 128;
constexpr int kSpanBands = 8;
constexpr int kMaxBands = 2 * kSpanBands;
constexpr int kMiddleBands = 12;  // only in place
constexpr unsigned kStepsInPlace = 8;
constexpr int kTileBytes = kBandRows * kStepColumns;

// With one span, a stage ends before the second.
struct Stage {
  Panel<kBlockRows> input;
  uint4 weight_scales[kMaxBands];
  float input_scales[RoundedRows::kCopiedScales];
  alignas(kPanelAlignment) Panel<kSpanBands * kBandRows> spans[2];
};

struct Problem {
  CUtensorMap input_map;
  CUtensorMap code_map;
  CUtensorMap scale_map;
  TileProduct product;
  TileWork work;
  RoundedRows input;
  RoundedRows rounded_output;
  int box_rows;  // of the input
  PipelineShape pipeline;

  constexpr bool paired() const { return work.tile_rows > kBlockRows; }
  constexpr bool has_block_scales() const {
    return product.weights.format.scales == TileScales::kBlocks;
  }
};

#ifdef SAPWOOD_HOPPER

// Two fragments to a band: its even rows, then its odd rows.
template <int kBands>
using Sums = float[2 * kBands][4];
using StepSums = uint32_t[2 * kSpanBands][4];

// Calls `visit` with this block's share of each of its items. The share may have no rows.
template <class Visit>
__device__ __forceinline__ void for_each_item(const Problem& problem, int row_tiles, Visit visit) {
  const int items =
      row_tiles * problem.work.column_tiles(problem.product.weights) * problem.work.splits;
  const int shift = problem.paired() ? 1 : 0;
  for (int index = blockIdx.x >> shift; index < items; index += gridDim.x >> shift) {
    TileItem item = find_item(problem.product, problem.work, row_tiles, index);
    const int skipped = min(static_cast<int>(blockIdx.x & shift) * kBlockRows, item.rows);
    item.first_row += skipped;
    item.first_output_row += skipped;
    item.rows = min(item.rows - skipped, kBlockRows);
    visit(item);
  }
}

// Calls `copy(stage, step, barrier)`, which brings `bytes`, for each step of the item.
template <class Copy>
__device__ __forceinline__ void fill_steps(const TileItem& item, Pipeline& pipeline, int bytes,
                                           Copy copy) {
#pragma unroll 1
  for (int step = item.first_step; step < item.end_step; ++step, pipeline.advance()) {
    Stage& stage = *reinterpret_cast<Stage*>(pipeline.await_empty(bytes));
    copy(stage, step, pipeline.filled());
  }
}

__device__ int first_band_of_all(const Problem& problem, const TileItem& item) {
  return item.expert * problem.product.weights.bands() + item.first_band;
}

__device__ void copy_weights(const Problem& problem, const TileItem& item, Pipeline& pipeline) {
  const int bands = problem.work.tile_bands;
  const int band = first_band_of_all(problem, item);
  const int own = blockIdx.x % 2 * bands / 2;
  fill_steps(item, pipeline, bands * kTileBytes, [&](Stage& stage, int step, Barrier& filled) {
    const int column = tile_column(step, kTileBytes);
    if (problem.paired()) {
      copy_box_to_both(reinterpret_cast<char*>(stage.spans) + own * kTileBytes, problem.code_map,
                       band + own, column, filled);
    } else {
      copy_box(stage.spans, problem.code_map, band, column, filled);
    }
  });
}

__device__ void copy_inputs(const Problem& problem, const TileItem& item, Pipeline& pipeline) {
  const int bytes = round_up(item.rows, problem.box_rows) * kStepColumns;
  fill_steps(item, pipeline, bytes, [&](Stage& stage, int step, Barrier& filled) {
#pragma unroll 1
    for (int row = 0; row < item.rows; row += problem.box_rows) {
      copy_box(stage.input.vectors[row], problem.input_map, item.first_row + row,
               step * kPanelColumns, filled);
    }
  });
}

__device__ void copy_scales(const Problem& problem, const TileItem& item, Pipeline& pipeline) {
  const int band = first_band_of_all(problem, item);
  const int bytes =
      sizeof(Stage::input_scales) + (problem.has_block_scales() ? sizeof(Stage::weight_scales) : 0);
  fill_steps(item, pipeline, bytes, [&](Stage& stage, int step, Barrier& filled) {
    copy_bytes(stage.input_scales,
               scales_of(problem.input) + problem.input.scale_index(item.first_row / 4 * 4, step),
               sizeof(stage.input_scales), filled);
    if (problem.has_block_scales()) {
      copy_box(stage.weight_scales, problem.scale_map, band, tile_column(step, sizeof(uint4)),
               filled);
    }
  });
}

// Makes the two warpgroups start their products in turn, so that one adds while the other
// multiplies.
class Turns {
 public:
  __device__ Turns(int own, bool needed) : own_(own), needed_(needed) {}

  __device__ void await() const {
    if (needed_) {
      asm volatile("bar.sync %0, 256;" ::"r"(1 + own_) : "memory");
    }
  }
  __device__ void pass() const {
    if (needed_) {
      asm volatile("bar.arrive %0, 256;" ::"r"(2 - own_) : "memory");
    }
  }

 private:
  int own_;
  bool needed_;
};

// clang-format off
#define SAPWOOD_WORDS_4(i) "+r"(sums[i][0]), "+r"(sums[i][1]), "+r"(sums[i][2]), "+r"(sums[i][3])
#define SAPWOOD_WORDS_16(i) \
  SAPWOOD_WORDS_4(i), SAPWOOD_WORDS_4(i + 1), SAPWOOD_WORDS_4(i + 2), SAPWOOD_WORDS_4(i + 3)
#define SAPWOOD_MULTIPLY(types, signs) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32." types \
               " {" SAPWOOD_NAMES_64 "}, %64, %65, %66" signs ";" \
               : SAPWOOD_WORDS_16(0), SAPWOOD_WORDS_16(4), SAPWOOD_WORDS_16(8), SAPWOOD_WORDS_16(12) \
               : "l"(a), "l"(b), "n"(kKeep ? 1 : 0))
// clang-format on

// sums[64, 128] = a[64, 32] * b[128, 32]^T, plus the old sums if kKeep.
template <bool kInteger, bool kKeep>
__device__ inline void multiply_bytes(StepSums& sums, uint64_t a, uint64_t b) {
  if constexpr (kInteger) {
    SAPWOOD_MULTIPLY("s32.s8.s8", "");
  } else {
    SAPWOOD_MULTIPLY("f32.e4m3.e4m3", ", 1, 1");
  }
}

template <bool kInteger, int kBands>
__device__ __forceinline__ void sum_steps(const Problem& problem, const TileItem& item,
                                          int first_row, Pipeline& pipeline, Sums<kBands>& sums) {
  constexpr int kSpans = kBands / kSpanBands;
  const int scale_index = item.first_row % 4 + first_row + warp_index() % 4 * 16 + lane_index() / 4;
  const bool has_block_scales = problem.has_block_scales();
  const Turns turns(first_row / 64, __shfl_sync(kAllLanes, item.rows, 0) > 64);
  StepSums step_sums;
  int held = -1;
  pipeline.await_full();
  // All that is not adding happens while the warpgroup's own products run.
#pragma unroll 1
  for (int left = item.end_step - item.first_step; left > 0; --left) {
    const Stage& stage = *reinterpret_cast<const Stage*>(pipeline.stage());
    const uint64_t input = describe_operand(stage.input.vectors[first_row]);
    float upper, lower;
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      const uint64_t weights = describe_operand(&stage.spans[span]);
      turns.await();
      begin_products();
      multiply_bytes<kInteger, false>(step_sums, input, weights);
#pragma unroll
      for (int part = 1; part < 4; ++part) {
        multiply_bytes<kInteger, true>(step_sums, input + part * kNextColumns,
                                       weights + part * kNextColumns);
      }
      commit_products();
      turns.pass();
      if (span == 0) {
        upper = stage.input_scales[scale_index];
        lower = stage.input_scales[scale_index + 8];
        if (held >= 0) {
          pipeline.release(held);
        }
      }
      float2 blocks{1, 1};
      if (has_block_scales) {
        const auto pairs = vector_at<uint2>(&stage.weight_scales[span * kSpanBands]);
        blocks = {unpack_pair(pairs.x).x, unpack_pair(pairs.y).x};
      }
      const float factors[2][2] = {{blocks.x * upper, blocks.x * lower},
                                   {blocks.y * upper, blocks.y * lower}};
      if (span == kSpans - 1) {
        held = pipeline.advance();
        if (left > 1) {
          pipeline.await_full();
        }
      }
      await_products<0>();
#pragma unroll
      for (int index = 0; index < 8 * kSpanBands; ++index) {
        uint32_t& bits = step_sums[index / 4][index % 4];
        asm volatile("" : "+r"(bits)::"memory");
        const float sum = kInteger ? __int2float_rn(bits) : __uint_as_float(bits);
        sums[2 * kSpanBands * span + index / 4][index % 4] +=
            sum * factors[index / 4 % 2][index % 4 / 2];
      }
    }
  }
  pipeline.release(held);
}

// clang-format off
#define SAPWOOD_ADD_PRODUCTS(width, names, operands, ...) \
  if constexpr (kBands * kBandRows == width) { \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k32.f32.e4m3.e4m3" \
                 " {" names "}, " operands ", 1, 1, 1;" : __VA_ARGS__ : "l"(a), "l"(b)); \
  }

// sums[64, 16 * kBands] += a[64, 32] * b[16 * kBands, 32]^T
template <int kBands>
__device__ inline void add_products(Sums<kBands>& sums, uint64_t a, uint64_t b) {
  SAPWOOD_ADD_PRODUCTS(192, SAPWOOD_NAMES_96, "%96, %97", SAPWOOD_SUMS_32(0), SAPWOOD_SUMS_32(8),
                       SAPWOOD_SUMS_32(16))
  SAPWOOD_ADD_PRODUCTS(256, SAPWOOD_NAMES_128, "%128, %129", SAPWOOD_SUMS_32(0), SAPWOOD_SUMS_32(8),
                       SAPWOOD_SUMS_32(16), SAPWOOD_SUMS_32(24))
}
// clang-format on

__device__ inline float reciprocal(float value) {
  float inverse;
  asm volatile("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(value));
  return inverse;
}

// Float32 totals in half the registers. A word has the leading 16 bits of two totals, and the rest
// of each stays in its sum, which is then small again. A sum counts in the unit of its row.
template <int kBands>
class Totals {
 public:
  __device__ explicit Totals(Sums<kBands>& sums) : sums_(sums) {}

  __device__ __forceinline__ void rescale(float2 factors) {
    for_each([&](uint32_t&, float& first, float& second, auto of_row) {
      first *= of_row(factors);
      second *= of_row(factors);
    });
  }

  __device__ __forceinline__ void promote(float2 units, float2 next_inverses) {
    for_each([&](uint32_t& word, float& first, float& second, auto of_row) {
      add(word, first, second, of_row(units));
      word = __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x7632);
      first = (first - __uint_as_float(word << 16)) * of_row(next_inverses);
      second = (second - __uint_as_float(word)) * of_row(next_inverses);
    });
  }

  // Leaves the totals in the sums.
  __device__ __forceinline__ void finish(float2 units) {
    for_each([&](uint32_t& word, float& first, float& second, auto of_row) {
      add(word, first, second, of_row(units));
    });
  }

 private:
  // The second total takes the first one's bits for its own last ones, which spares a mask.
  __device__ static void add(uint32_t word, float& first, float& second, float unit) {
    first = fmaf(first, unit, __uint_as_float(word << 16));
    second = fmaf(second, unit, __uint_as_float(word));
  }

  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int index = 0; index < 4 * kBands; ++index) {
      float* pair = &sums_[index / 2][index % 2 * 2];
      visit(words_[index], pair[0], pair[1],
            [=](float2 rows) { return index % 2 == 0 ? rows.x : rows.y; });
    }
  }

  Sums<kBands>& sums_;
  uint32_t words_[4 * kBands] = {};
};

template <int kBands>
__device__ __forceinline__ void sum_in_place(const Problem& problem, const TileItem& item,
                                             int first_row, Pipeline& pipeline,
                                             Sums<kBands>& sums) {
  const int scale_index = item.first_row % 4 + first_row + warp_index() % 4 * 16 + lane_index() / 4;
  const Turns turns(first_row / 64, __shfl_sync(kAllLanes, item.rows, 0) > 64);
  // A step that is too small to matter counts as a little larger, so that no sum overflows.
  float2 least{};
  const auto await_units = [&] {
    const float* scales = reinterpret_cast<const Stage*>(pipeline.await_full())->input_scales;
    const float2 units{fmaxf(scales[scale_index], least.x),
                       fmaxf(scales[scale_index + 8], least.y)};
    least = {fmaxf(least.x, units.x * 0x1p-40F), fmaxf(least.y, units.y * 0x1p-40F)};
    return units;
  };
  Totals<kBands> totals(sums);
  float2 units = await_units();
#pragma unroll 1
  for (int left = __shfl_sync(kAllLanes, item.end_step - item.first_step - 1, 0);; --left) {
    const Stage& stage = *reinterpret_cast<const Stage*>(pipeline.stage());
    const uint64_t input = describe_operand(stage.input.vectors[first_row]);
    const uint64_t weights = describe_operand(stage.spans);
    pin(sums);
    turns.await();
    begin_products();
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      add_products<kBands>(sums, input + part * kNextColumns, weights + part * kNextColumns);
    }
    commit_products();
    turns.pass();
    const int held = pipeline.advance();
    const float2 next = left > 0 ? await_units() : units;
    float2 inverses{reciprocal(next.x), reciprocal(next.y)};
    int changes = __any_sync(kAllLanes, next.x != units.x || next.y != units.y);
    asm volatile("" : "+f"(inverses.x), "+f"(inverses.y), "+r"(changes));  // ahead of the wait
    await_products<0>();
    pin(sums);
    pipeline.release(held);
    if (left == 0) {
      break;
    }
    if (left % kStepsInPlace == 0) {
      totals.promote(units, inverses);
    } else if (changes) {
      totals.rescale({units.x * inverses.x, units.y * inverses.y});
    }
    units = next;
  }
  totals.finish(units);
}

// Turns a warp's sums into outputs. Of each band, a lane has four neighboring rows of the weights,
// for the upper and the lower of two rows of the input.
template <int kBands>
class Epilogue {
 public:
  __device__ Epilogue(const Problem& problem, const TileItem& item, int first_row,
                      Sums<kBands>& sums)
      : problem_(problem),
        product_(problem.product),
        item_(item),
        sums_(sums),
        upper_row_(first_row + warp_index() % 4 * 16 + lane_index() / 4),
        first_(item.first_band * kBandRows + lane_index() % 4 * 4) {}

  __device__ __forceinline__ void run() {
    apply_terms();
    if (product_.nonlinearity == Nonlinearity::kSwiglu) {
      apply_gates([&](float gate, float up) { return swiglu(product_.swiglu, gate, up); });
    } else if (product_.nonlinearity == Nonlinearity::kGeluTanh) {
      apply_gates([](float gate, float up) { return apply_gate(Gate::kGeluTanh, gate, up); });
    } else if (product_.nonlinearity == Nonlinearity::kRelu2) {
      for_each_sum([](int, float& sum) { sum = relu2(sum); });
    }
    if (kBands == kMaxBands && problem_.rounded_output.codes != nullptr) {
      store_rounded();
    } else if (product_.weights.gated) {
      store_gated();
    } else if (product_.output.dtype == DType::kBF16) {
      store<Bf16>(
          [](Bf16* target, float4 values) { vector_at<uint2>(target) = pack_four(values); });
    } else if (product_.accumulate) {
      // The only writer; an atomic merely spares the round trip of a load.
      store<float>(
          [](float* target, float4 values) { atomicAdd(&vector_at<float4>(target), values); });
    } else {
      store<float>([](float* target, float4 values) { vector_at<float4>(target) = values; });
    }
  }

 private:
  __device__ bool has_row(int lower) const { return upper_row_ + 8 * lower < item_.rows; }
  __device__ int output_row(int lower) const {
    return item_.first_output_row + upper_row_ + 8 * lower;
  }
  __device__ bool has_band(int band) const {
    return first_ + band * kBandRows < product_.weights.rows();
  }
  // For the lane's weight row 0 to 3 of a band.
  __device__ float& sum(int band, int row, int lower) const {
    return sums_[2 * band + row % 2][2 * lower + row / 2];
  }
  __device__ float2 gated(int band, int lower) const {
    return {sum(band, 0, lower), sum(band, 2, lower)};
  }

  // `visit` also gets the sum's weight row, counted from the lane's first.
  template <class Visit>
  __device__ __forceinline__ void for_each_sum(Visit visit) const {
#pragma unroll
    for (int index = 0; index < 8 * kBands; ++index) {
      visit(index / 8 * kBandRows + index / 2 % 4, sum(index / 8, index / 2 % 4, index % 2));
    }
  }

  __device__ __forceinline__ void apply_terms() const {
    const TiledMatrix& weights = product_.weights;
    if (weights.row_scales != nullptr) {
      const float* scales =
          weights.row_scales + item_.expert * weights.bands() * kBandRows + first_;
      float4 band_scales[kBands];
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        band_scales[band] =
            has_band(band) ? __ldg(&vector_at<float4>(scales + band * kBandRows)) : float4{};
      }
      for_each_sum([&](int row, float& sum) { sum *= (&band_scales[row / kBandRows].x)[row % 4]; });
    }
    if (const float* first = find_bias(product_, item_.expert, first_); first != nullptr) {
      for_each_sum([&](int row, float& sum) {
        const int offset = weights.gated ? row % 2 * weights.outputs + row / 2 : row;
        sum += has_band(row / kBandRows) ? __ldg(first + offset) : 0;
      });
    }
  }

  // Leaves the outputs in place of the gates, and zeros beyond the last.
  template <class Function>
  __device__ __forceinline__ void apply_gates(Function function) const {
#pragma unroll
    for (int index = 0; index < 4 * kBands; ++index) {
      const int band = index / 4;
      float& gate = sum(band, index & 2, index % 2);
      const float value = function(gate, sum(band, (index & 2) + 1, index % 2));
      gate = has_band(band) ? value : 0;
    }
  }

  template <class T, class Store>
  __device__ __forceinline__ void store(Store store_four) const {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      T* target = row_of<T>(product_.output, output_row(lower)) + first_;
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        if (has_row(lower) && has_band(band)) {
          store_four(target + band * kBandRows, {sum(band, 0, lower), sum(band, 1, lower),
                                                 sum(band, 2, lower), sum(band, 3, lower)});
        }
      }
    }
  }

  __device__ __forceinline__ void store_gated() const {
#pragma unroll
    for (int index = 0; index < kBands / 2; ++index) {
      const int lower = index % 2;
      const int band = index / 2 * 4;
      const auto word = [&](int next) {
        return pack_pair(gated(band + next, lower).x, gated(band + next, lower).y);
      };
      const uint4 words = transpose_quad({word(0), word(1), word(2), word(3)});
      const int column = 8 * (item_.first_band + band + lane_index() % 4);
      if (has_row(lower) && column < product_.weights.outputs) {
        vector_at<uint4>(row_of<Bf16>(product_.output, output_row(lower)) + column) = words;
      }
    }
  }

  // The item's outputs are one step of the next product.
  __device__ __forceinline__ void store_rounded() const {
    const RoundedRows& output = problem_.rounded_output;
    const int step = item_.first_band / kMaxBands;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      float largest = 0;
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        largest = fmaxf(largest, fmaxf(fabsf(gated(band, lower).x), fabsf(gated(band, lower).y)));
      }
      const Rounding rounding(output.element, warp_reduce<1, 4>(largest, Max{}));
      uint8_t* target =
          output.codes + (int64_t{output_row(lower)} * output.steps + step) * kStepColumns;
#pragma unroll
      for (int band = 0; band < kBands; band += 8) {
        const auto word = [&](int slice) {
          return rounding.word(gated(band + 2 * slice, lower), gated(band + 2 * slice + 1, lower));
        };
        const uint4 words = transpose_quad({word(0), word(1), word(2), word(3)});
        if (has_row(lower)) {
          vector_at<uint4>(target + 8 * band + 16 * (lane_index() % 4)) = words;
        }
      }
      if (has_row(lower) && lane_index() % 4 == 0) {
        scales_of(output)[output.scale_index(output_row(lower), step)] = rounding.scale();
      }
    }
  }

  const Problem& problem_;
  const TileProduct& product_;
  const TileItem& item_;
  Sums<kBands>& sums_;
  int upper_row_;  // of the item
  int first_;      // row of the weights
};

#endif

template <int kBands, bool kInPlace>
__global__ void __launch_bounds__(kThreads, 1)
    byte_gemm_kernel(const __grid_constant__ Problem problem) {
#ifdef SAPWOOD_HOPPER
  extern __shared__ __align__(kPanelAlignment) uint4 memory[];
  Pipeline pipeline(memory, problem.pipeline, problem.paired());
  pipeline.open(2 * kWarpgroupSize / kWarpSize, kProducers);
  release_successor();
  const int warp = __shfl_sync(kAllLanes, warp_index(), 0);
  if (warp != 0 || problem.work.tiles != nullptr) {
    await_inputs();  // dense weights can be fetched while the kernel ahead is still running
  }
  const int row_tiles = __shfl_sync(kAllLanes, count_row_tiles(problem.product, problem.work), 0);
  if (const int warpgroup = warpgroup_index(); warpgroup == 0) {
    become_producer();
    if (warp < kProducers && is_elected()) {
      for_each_item(problem, row_tiles, [&](const TileItem& item) {
        warp == 0   ? copy_weights(problem, item, pipeline)
        : warp == 1 ? copy_inputs(problem, item, pipeline)
                    : copy_scales(problem, item, pipeline);
      });
    }
    pipeline.close();
  } else {
    become_consumer();
    const int first_row = 64 * (warpgroup - 1);
    Turns(1, warpgroup == 2).pass();  // the first turn
    for_each_item(problem, row_tiles, [&](const TileItem& item) {
      if (__shfl_sync(kAllLanes, item.rows, 0) <= first_row) {
        pipeline.sit_out(item.end_step - item.first_step);
        return;
      }
      prefetch_terms(problem.product, item.expert, item.first_band * kBandRows + lane_index() * 8);
      Sums<kBands> sums = {};
      if constexpr (kInPlace) {
        sum_in_place<kBands>(problem, item, first_row, pipeline, sums);
      } else if (problem.input.element == Element::kI8) {
        sum_steps<true, kBands>(problem, item, first_row, pipeline, sums);
      } else {
        sum_steps<false, kBands>(problem, item, first_row, pipeline, sums);
      }
      Epilogue<kBands>(problem, item, first_row, sums).run();
    });
    pipeline.close();
  }
#endif
}

}  // namespace

void byte_gemm(const Queue& queue, const TileProduct& product, const TileWork& work,
               const RoundedRows& input, const RoundedRows& rounded_output) {
  const TiledMatrix& weights = product.weights;
  const bool wide = work.tile_bands == kMaxBands;
  SAPWOOD_CHECK(input.element == weights.format.rounded_inputs);
  SAPWOOD_CHECK(rounded_output.codes == nullptr || (wide && weights.gated));
  const int cluster = work.tile_rows / kBlockRows;
  // An expert's tile may be nearly empty, so it is copied in pieces.
  const int box_rows = work.tiles == nullptr ? kBlockRows : kBlockRows / 2;
  const int columns = input.steps * kPanelColumns;  // as the map counts them, in pairs of bytes
  const Problem problem{
      .input_map = make_tensor_map(input.codes, input.rows, columns, columns, box_rows),
      .code_map = make_tile_map(weights, weights.codes, kTileBytes, work.tile_bands / cluster),
      .scale_map = make_tile_map(weights, weights.scales, weights.format.scale_bytes(), kMaxBands),
      .product = product,
      .work = work,
      .input = input,
      .rounded_output = rounded_output,
      .box_rows = box_rows,
      .pipeline = PipelineShape::fit(queue.max_shared_bytes,
                                     sizeof(Stage) - (kMaxBands - work.tile_bands) * kTileBytes),
  };
  const Grid grid{
      .blocks = dim3(cluster * std::min(work.max_items(product), queue.multiprocessors / cluster)),
      .threads = kThreads,
      .shared_bytes = problem.pipeline.bytes(),
      .cluster_blocks = static_cast<unsigned>(cluster),
  };
  if (work.tile_bands == kSpanBands) {
    launch(queue, byte_gemm_kernel<kSpanBands, false>, grid, problem);
  } else if (!sums_in_place(weights.format)) {
    launch(queue, byte_gemm_kernel<kMaxBands, false>, grid, problem);
  } else {
    launch(queue, wide ? byte_gemm_kernel<kMaxBands, true> : byte_gemm_kernel<kMiddleBands, true>,
           grid, problem);
  }
}

}  // namespace sapwood::cuda
