// How the products of a few rows stream bfloat16 weights through a ring in shared memory.
//
// Each multiprocessor gets one block, and each block a run of tiles of 8 weight rows. A tile is cut
// into stages of 1,024 columns, of which each warp fetches and multiplies 128. So warps need not
// meet for the ring, and memory is read in runs of 2 KiB.
#pragma once

#include <algorithm>

#include "backend/cuda/kernels/primitives.cuh"
#include "backend/cuda/kernels/queue.h"

namespace sapwood::cuda {

inline constexpr int kWarps = 8;
inline constexpr int kThreads = kWarps * kWarpSize;
inline constexpr int kTileRows = 8;
inline constexpr int kWarpColumns = 128;
inline constexpr int kStageColumns = kWarps * kWarpColumns;
inline constexpr int kRowVectors = kWarpColumns / 8;  // of 16 bytes

struct WarpStage {
  __device__ uint4& at(int row, int vector) { return vectors[row][vector ^ (row % 2 * 4)]; }

  // Starts to copy the warp's share of a stage, with zeros beyond the matrix's columns. The last
  // row before `end_row` stands in for later ones.
  __device__ void load(const Tensor& matrix, int first_row, int end_row, int first_column,
                       uint64_t policy) {
    const int vector = lane_index() % kRowVectors;
    const int column = first_column + warp_index() * kWarpColumns + 8 * vector;
    const bool present = first_row < end_row && column < matrix.columns;
    const Bf16* source = static_cast<const Bf16*>(matrix.data) + (present ? column : 0);
#pragma unroll
    for (int pair = 0; pair < kTileRows; pair += 2) {
      const int row = pair + lane_index() / kRowVectors;
      const int64_t start =
          int64_t{min(first_row + row, end_row - 1)} * static_cast<int>(matrix.stride);
      asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(
                       shared_address(&at(row, vector))),
                   "l"(source + start), "r"(present ? 16 : 0), "l"(policy)
                   : "memory");
    }
  }

  uint4 vectors[kTileRows][kRowVectors];
};

using Stage = WarpStage[kWarps];

// The weight rows of this block.
struct TileRun {
  __device__ explicit TileRun(const Tensor& weights) {
    const int all_tiles = ceil_div(weights.rows, kTileRows);
    first_tile = all_tiles * blockIdx.x / gridDim.x;
    tiles = all_tiles * (blockIdx.x + 1) / gridDim.x - first_tile;
    end_row = min(weights.rows, (first_tile + tiles) * kTileRows);
  }

  int first_tile;
  int tiles;
  int end_row;
};

// The tiles of the fullest block.
struct StreamShape {
  StreamShape(const Queue& queue, const Tensor& weights)
      : blocks(std::min(ceil_div(weights.rows, kTileRows), queue.multiprocessors)),
        tiles(ceil_div(ceil_div(weights.rows, kTileRows), blocks)),
        tile_stages(ceil_div(weights.columns, kStageColumns)) {}

  int blocks;
  int tiles;
  int tile_stages;
};

// A large matrix gets a ring of more than half the shared memory. Besides its depth, that keeps two
// blocks off one multiprocessor, where each would get half the bandwidth and all others would wait.
// Narrow matrices belong to small models, which gain more from room for a second kernel.
inline bool wants_deep_ring(const Tensor& weights) {
  return weights.columns >= 4096;
}

}  // namespace sapwood::cuda
