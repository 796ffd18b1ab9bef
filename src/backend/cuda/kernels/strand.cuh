// Products of a few input rows whose every sum is one chain of matrix instructions, 16 adjacent
// columns at a time. Hopper rounds `mma` and `wgmma` alike, so these have the bits of the kernels
// for large batches. Bound by reading the weights: two chains outrun a multiprocessor's share of
// the memory.
//
// Work: a tile is 8 pairs of weight rows. A block's tiles are dealt to up to four strands, each a
// warp that multiplies and a warp that feeds it.
//
// Memory: each strand has a ring, which the copy engine can fill while the kernel ahead still runs.
// The input rows follow the rings.
#pragma once

#include <algorithm>

#include "backend/cuda/kernels/gemm_hopper.cuh"
#include "backend/cuda/kernels/load_matrices.cuh"
#include "backend/cuda/kernels/row_norm.cuh"

namespace sapwood::cuda {

inline constexpr int kMaxStrands = 4;
inline constexpr int kStrandThreads = 2 * kMaxStrands * kWarpSize;
inline constexpr int kTilePairs = 8;
inline constexpr int kChainColumns = 32;  // the rows of both operands are multiples of this
static_assert(kStrandThreads == kNormThreads);

// The padding spreads 8 rows over all banks.
constexpr int padded_columns(int columns) {
  return columns + 8;
}

struct StrandLayout {
  int strands = 0;
  int stage_columns = 0;
  PipelineShape ring;

  // For a block with up to `tiles` tiles of `columns`, whose rings may take `room_bytes`. Long
  // copies are the faster, as long as a ring has two.
  static StrandLayout fit(int tiles, int columns, int room_bytes) {
    const StrandLayout wide = with_stages_of(512, tiles, columns, room_bytes);
    return wide.ring.stages > 1 ? wide : with_stages_of(256, tiles, columns, room_bytes);
  }

  static StrandLayout with_stages_of(int most_columns, int tiles, int columns, int room_bytes) {
    const int strands = ceil_div(tiles, ceil_div(tiles, kMaxStrands));
    const int stage_columns =
        round_up(ceil_div(columns, ceil_div(columns, most_columns)), kChainColumns);
    const int stage_bytes = 2 * kTilePairs * padded_columns(stage_columns) * sizeof(Bf16);
    const int steps = ceil_div(tiles, strands) * ceil_div(columns, stage_columns);
    const int stages = std::min(
        {std::max(1, room_bytes / (strands * stage_bytes)), steps, int{PipelineShape::kMaxStages}});
    return {strands, stage_columns, {stages, stage_bytes}};
  }

  constexpr int bytes() const { return strands * ring.bytes(); }
};

#ifdef SAPWOOD_HOPPER

__device__ inline bool feeds_strand() {
  return warp_index() >= kMaxStrands;
}

// One thread's view of its strand. `row_of(tile, pair, member)` names a row of the weights, and is
// called by whole warps.
template <class RowOf>
class Strand {
 public:
  // All threads make one, and meet in `stage_rows` before they run it.
  __device__ Strand(void* memory, const StrandLayout& layout, const Tensor& weights, int tiles,
                    RowOf row_of)
      : layout_(layout),
        weights_(weights),
        row_of_(row_of),
        pipeline_(ring_of(memory, warp_index() % kMaxStrands)),
        tile_(warp_index() % kMaxStrands < layout.strands ? warp_index() % kMaxStrands : tiles),
        tiles_(tiles) {
    if (feeds_strand() && tile_ < tiles_) {
      pipeline_.reset(1);
    }
  }

  __device__ void fill() {
    if (feeds_strand()) {
      feed(layout_.ring.stages);
    }
  }

  // `input_of(tile)` is the input row in shared memory that lane % 8 stands for. Calls
  // finish(tile, sums), where sums[2 * member + i] is that of pair lane / 4 with input row
  // 2 * (lane % 4) + i.
  template <class InputOf, class Finish>
  __device__ void run(InputOf input_of, Finish finish) {
    if (feeds_strand()) {
      feed(INT32_MAX);
      return;
    }
    for (; tile_ < tiles_; tile_ += layout_.strands) {
      const Bf16* input = input_of(tile_) + lane_index() / 8 * 8;
      float sums[4] = {};
      for (int column = 0; column < weights_.columns; column += layout_.stage_columns) {
        multiply_stage(input + column, min(layout_.stage_columns, weights_.columns - column), sums);
      }
      finish(tile_, sums);
    }
  }

 private:
  __device__ Pipeline ring_of(void* memory, int strand) const {
    return {static_cast<char*>(memory) + strand * layout_.ring.bytes(), layout_.ring, false};
  }

  __device__ Bf16* staged_row() const {
    return reinterpret_cast<Bf16*>(pipeline_.stage()) +
           lane_index() % 16 * padded_columns(layout_.stage_columns);
  }

  __device__ void feed(int stages) {
#pragma unroll 1
    for (; stages > 0 && tile_ < tiles_; --stages) {
      const int row = row_of_(tile_, lane_index() % kTilePairs, lane_index() / kTilePairs % 2);
      const int bytes = min(layout_.stage_columns, weights_.columns - column_) * sizeof(Bf16);
      if (lane_index() == 0) {
        pipeline_.await_empty(2 * kTilePairs * bytes);
      }
      __syncwarp();
      if (lane_index() < 2 * kTilePairs) {
        stream_bytes(staged_row(), row_of<Bf16>(weights_, row) + column_, bytes,
                     pipeline_.filled());
      }
      pipeline_.advance();
      column_ += layout_.stage_columns;
      if (column_ >= weights_.columns) {
        column_ = 0;
        tile_ += layout_.strands;
      }
    }
  }

  __device__ void multiply_stage(const Bf16* input, int columns, float (&sums)[4]) {
    const Bf16* weights = staged_row() + lane_index() / 16 * 8;
    pipeline_.await_full();
#pragma unroll 8
    for (int column = 0; column < columns; column += kChainColumns) {
      const uint4 values = load_matrices<false>(input + column);
      multiply_add(sums, load_matrices<false>(weights + column), {values.x, values.y});
      multiply_add(sums, load_matrices<false>(weights + column + 16), {values.z, values.w});
    }
    pipeline_.release(pipeline_.advance());
  }

  const StrandLayout& layout_;
  const Tensor& weights_;
  RowOf row_of_;
  Pipeline pipeline_;
  int tile_;
  int tiles_;
  int column_ = 0;  // of the next stage to feed
};

// Brings rows of `input` to shared memory, through `norm` if they are float32.
__device__ inline void stage_rows(const Tensor& input, int first_row, int rows, const RowNorm& norm,
                                  Bf16* values) {
#pragma unroll 1
  for (int row = first_row; row < first_row + rows; ++row) {
    if (input.dtype == DType::kF32) {
      norm.apply(row_of<float>(input, row), [&](int column, float4 normalized) {
        vector_at<uint2>(values + column) = pack_four(normalized);
      });
    } else if (!feeds_strand()) {
      for (int column = 8 * threadIdx.x; column < input.columns; column += 4 * kStrandThreads) {
        copy_async(values + column, row_of<Bf16>(input, row) + column, true);
      }
    }
    values += padded_columns(input.columns);
  }
  commit_copies();
  await_copies<0>();
  __syncthreads();
}

#endif

}  // namespace sapwood::cuda
