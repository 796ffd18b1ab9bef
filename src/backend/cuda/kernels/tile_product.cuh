// What the products with tiles share: finding an item, fetching a tile, and finishing sums.
#pragma once

#include "backend/cuda/kernels/gate.cuh"
#include "backend/cuda/kernels/moe.cuh"
#include "backend/cuda/kernels/rounding.cuh"
#include "backend/cuda/kernels/tile_codec.cuh"
#include "backend/cuda/kernels/tile_product.h"

namespace sapwood::cuda {

struct TileItem : RowTile {
  int first_band;  // of the member
  int first_step;
  int end_step;
  int first_output_row;
};

// For experts, only after `await_inputs`.
__device__ inline int count_row_tiles(const TileProduct& product, const TileWork& work) {
  return work.tiles != nullptr ? __ldcg(work.tile_count)
                               : ceil_div(product.input.rows, work.tile_rows);
}

__device__ inline TileItem find_item(const TileProduct& product, const TileWork& work,
                                     int row_tiles, int index) {
  const int split = index % work.splits;
  const auto [row_tile, column_tile] =
      place_in_strips(index / work.splits, row_tiles, work.column_tiles(product.weights),
                      work.tile_rows > 128 ? 8 : 16);
  const int first_row = row_tile * work.tile_rows;
  const RowTile tile = work.tiles != nullptr
                           ? work.tiles[row_tile]
                           : RowTile{static_cast<int>(blockIdx.y), first_row,
                                     min(work.tile_rows, product.input.rows - first_row)};
  const int steps = product.weights.steps();
  return {tile, column_tile * work.tile_bands, steps * split / work.splits,
          steps * (split + 1) / work.splits, split * product.input.rows + tile.first_row};
}

// A warp starts copying a tile to shared memory: its codes, then its scales. Codes that are read
// once can be the first to leave L2. CUDA 13.0 miscompiles that hint for a target that is the sum
// of a lane's address and a uniform one, so it is given only where that is known not to happen.
template <bool kReadOnce = false>
class TileCopier {
 public:
  __device__ explicit TileCopier(const TiledMatrix& matrix)
      : matrix_(matrix), scale_bytes_(matrix.format.scale_bytes()) {}

  // `band` counts those of all members.
  __device__ void seek(int band, int step) {
    const int64_t tile = int64_t{band} * matrix_.steps() + step;
    codes_ = matrix_.codes + tile * matrix_.format.code_bytes() + 16 * lane_index();
    scales_ = matrix_.scales + tile * scale_bytes_ + 16 * lane_index();
  }

  __device__ void copy_next(uint32_t target, int code_bytes) {
    target += 16 * lane_index();
#pragma unroll
    for (int offset = 0; offset < code_bytes; offset += 16 * kWarpSize) {
      copy<kReadOnce>(target + offset, codes_ + offset);
    }
    if (16 * lane_index() < scale_bytes_) {
      copy<false>(target + code_bytes, scales_);
    }
    codes_ += code_bytes;
    scales_ += scale_bytes_;
  }

 private:
  template <bool kHinted>
  __device__ void copy(uint32_t target, const uint8_t* source) const {
#if __CUDA_ARCH__ == 900
    if constexpr (kHinted) {
      asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(target),
                   "l"(source), "l"(policy_)
                   : "memory");
      return;
    }
#endif
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
  }

  const TiledMatrix& matrix_;
  int scale_bytes_;
  const uint8_t* codes_ = nullptr;
  const uint8_t* scales_ = nullptr;
  uint64_t policy_ = read_once_policy();
};

inline constexpr int kMaxCopyStages = 10;

// Waits for the oldest of `stages` groups of copies.
template <int kLeast = 1, int kMost = kMaxCopyStages>
__device__ inline void await_oldest(int stages) {
  constexpr int kMiddle = (kLeast + kMost) / 2;
  if constexpr (kLeast == kMost) {
    await_copies<kLeast - 1>();
  } else if (stages <= kMiddle) {
    await_oldest<kLeast, kMiddle>(stages);
  } else {
    await_oldest<kMiddle + 1, kMost>(stages);
  }
}

// Both are null where there is nothing to apply to a row of a member.
__device__ inline const float* find_row_scale(const TiledMatrix& weights, int member, int row) {
  return weights.row_scales != nullptr && row < weights.rows()
             ? weights.row_scales + member * weights.bands() * kBandRows + row
             : nullptr;
}

__device__ inline const float* find_bias(const TileProduct& product, int member, int row) {
  const TiledMatrix& weights = product.weights;
  return product.bias != nullptr && row < weights.rows()
             ? product.bias + member * weights.rows() +
                   (weights.gated ? row % 2 * weights.outputs + row / 2 : row)
             : nullptr;
}

// Asks for a row's scale and bias a main loop before they are needed.
__device__ inline void prefetch_terms(const TileProduct& product, int member, int row) {
  for (const float* term :
       {find_row_scale(product.weights, member, row), find_bias(product, member, row)}) {
    if (term != nullptr) {
      asm volatile("prefetch.global.L1 [%0];" ::"l"(term));
    }
  }
}

__device__ inline float value_or(const float* value, float absent) {
  return value != nullptr ? __ldg(value) : absent;
}

// The scales and biases of an even row and the next.
struct RowTerms {
  float2 scales;
  float2 biases;

  __device__ static RowTerms of(const TileProduct& product, int member, int row) {
    return {{value_or(find_row_scale(product.weights, member, row), 1),
             value_or(find_row_scale(product.weights, member, row + 1), 1)},
            {value_or(find_bias(product, member, row), 0),
             value_or(find_bias(product, member, row + 1), 0)}};
  }
  __device__ float2 apply(float even, float odd) const {
    return {even * scales.x + biases.x, odd * scales.y + biases.y};
  }
};

__device__ inline float gated_value(const TileProduct& product, float gate, float up) {
  return product.nonlinearity == Nonlinearity::kSwiglu ? swiglu(product.swiglu, gate, up)
                                                       : apply_gate(Gate::kGeluTanh, gate, up);
}

__device__ inline float ungated_value(const TileProduct& product, float value) {
  return product.nonlinearity == Nonlinearity::kRelu2 ? relu2(value) : value;
}

// Stores what the values of an even row and the next give, in an output of any shape and type.
// `start` is the index of the member's first output for this token.
__device__ inline void store_row_pair(const TileProduct& product, int64_t start, int row,
                                      float2 values) {
  const auto store = [&](int column, float value) {
    if (column >= product.weights.outputs) {
      return;
    }
    if (product.output.dtype == DType::kBF16) {
      static_cast<Bf16*>(product.output.data)[start + column] = __float2bfloat16(value);
    } else if (float* target = static_cast<float*>(product.output.data) + start + column;
               product.accumulate) {
      atomicAdd(target, value);  // the only writer; this spares the round trip of a load
    } else {
      *target = value;
    }
  };
  if (product.weights.gated) {
    store(row / 2, gated_value(product, values.x, values.y));
  } else {
    store(row, ungated_value(product, values.x));
    store(row + 1, ungated_value(product, values.y));
  }
}

}  // namespace sapwood::cuda
