// The general product with tiles, for any format, output and GPU. Bound by memory at small batches,
// and at large ones by reading the inputs from shared memory.
//
// Work: a block takes one item of up to 64 rows by 8 bands, a band for each warp.
//
// Memory: inputs and tiles stream through a ring, a step at a time.
#include <algorithm>

#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/tile_product.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kWarps = kLargestPortableWork.tile_bands;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kFragments = kLargestPortableWork.tile_rows / 8;
constexpr int kRowVectors = kStepColumns / 8;
constexpr int kRowBytes = 16 * (kRowVectors + 1);  // neighboring rows start in different banks
constexpr int kMaxStages = 6;
static_assert(kMaxStages - 1 <= kMaxCopyStages);

using Sums = float[kFragments][4];

struct Problem {
  TileProduct product;
  TileWork work;
  int stages;

  // A stage is the rows of the input, and then a tile for each warp.
  constexpr int input_bytes() const { return work.tile_rows * kRowBytes; }
  constexpr int stage_bytes() const {
    return input_bytes() + kWarps * product.weights.format.tile_bytes();
  }
  // Which run of the input's and the output's columns an item has.
  __device__ int run_of(const TileItem& item) const {
    return work.tiles != nullptr ? 0 : item.expert;
  }
};

// Rows beyond the item's stay as they are, since nothing is stored from them.
__device__ void copy_inputs(const Problem& problem, const TileItem& item, int step, char* stage) {
  const int inputs = problem.product.weights.inputs;
  const int vector = threadIdx.x % kRowVectors;
  const int column = step * kStepColumns + 8 * vector;
  for (int row = threadIdx.x / kRowVectors; row < item.rows; row += kThreads / kRowVectors) {
    const Bf16* source =
        row_of<Bf16>(problem.product.input, item.first_row + row) + problem.run_of(item) * inputs;
    copy_async(stage + row * kRowBytes + 16 * vector, source + min(column, inputs - 8),
               column < inputs);
  }
}

__device__ void multiply_step(const TileFormat& format, uint32_t tile, uint32_t inputs, int rows,
                              Sums& sums) {
  HalfTile slices[2];
  with_any_codec(format, [&]<class Codec>(Codec) {
    Codec::decode(format, tile, tile + Codec::kCodeBytes, 0, slices[0]);
    Codec::decode(format, tile, tile + Codec::kCodeBytes, 1, slices[1]);
  });
  inputs += lane_index() % 8 * kRowBytes + lane_index() / 8 * 16;
#pragma unroll
  for (int first = 0; first < kFragments && 8 * first < rows; first += 2) {
#pragma unroll
    for (int slice = 0; slice < 8; slice += 2) {
#pragma unroll
      for (int fragment = first; fragment < first + 2; ++fragment) {
        const uint4 values = load_fragments(inputs + 8 * fragment * kRowBytes + 32 * slice);
        multiply_add(sums[fragment], slices[slice / 4][slice % 4], {values.x, values.y});
        multiply_add(sums[fragment], slices[slice / 4][slice % 4 + 1], {values.z, values.w});
      }
    }
  }
}

// Sums leave the registers through `room`, so that one copy of the general store serves all.
__device__ void finish(const Problem& problem, const TileItem& item, int band, const Sums& sums,
                       float2* room) {
  const TileProduct& product = problem.product;
  const int row = band * kBandRows + lane_index() / 4 * 2;
  const RowTerms terms = RowTerms::of(product, item.expert, row);
  const auto token_of = [](int index) { return index / 2 * 8 + lane_index() % 4 * 2 + index % 2; };
#pragma unroll
  for (int index = 0; index < 2 * kFragments; ++index) {
    if (token_of(index) < item.rows) {
      room[index * kThreads] =
          terms.apply(sums[index / 2][index % 2], sums[index / 2][2 + index % 2]);
    }
  }
#pragma unroll 1
  for (int index = 0; token_of(index) < item.rows; ++index) {
    const int64_t start = (item.first_output_row + token_of(index)) * product.output.stride +
                          problem.run_of(item) * product.weights.outputs;
    const float2 values = room[index * kThreads];
    if (const int32_t* order = product.weights.output_order; order == nullptr) {
      store_row_pair(product, start, row, values);
    } else if (row < product.weights.outputs) {
      Bf16* target = static_cast<Bf16*>(product.output.data) + start;
      target[order[row]] = values.x;
      target[order[row + 1]] = values.y;
    }
  }
}

__global__ void __launch_bounds__(kThreads, 2)
    tile_gemm_kernel(const __grid_constant__ Problem problem) {
  extern __shared__ uint4 memory[];
  const auto& [product, work, stages] = problem;
  const TiledMatrix& weights = product.weights;
  take_turn();
  const int row_tiles = count_row_tiles(product, work);
  if (blockIdx.x >= row_tiles * work.column_tiles(weights) * work.splits) {
    return;
  }
  const TileItem item = find_item(product, work, row_tiles, blockIdx.x);
  const int band = item.first_band + warp_index();
  const bool has_band = band < weights.bands();
  const auto stage_of = [&](int step) {
    return reinterpret_cast<char*>(memory) + step % problem.stages * problem.stage_bytes();
  };
  const int tile_offset = problem.input_bytes() + warp_index() * weights.format.tile_bytes();
  TileCopier copier(weights);
  copier.seek(item.expert * weights.bands() + band, item.first_step);

  Sums sums = {};
#pragma unroll 1
  for (int step = item.first_step - (stages - 1); step < item.end_step; ++step) {
    if (step >= item.first_step) {
      await_oldest(stages - 1);
      __syncthreads();
    }
    if (const int ahead = step + stages - 1; ahead < item.end_step) {
      copy_inputs(problem, item, ahead, stage_of(ahead));
      if (has_band) {
        copier.copy_next(shared_address(stage_of(ahead) + tile_offset),
                         weights.format.code_bytes());
      }
    }
    commit_copies();
    if (step >= item.first_step && has_band) {
      const uint32_t stage = shared_address(stage_of(step));
      multiply_step(weights.format, stage + tile_offset, stage, item.rows, sums);
    }
  }
  __syncthreads();
  finish(problem, item, band, sums, reinterpret_cast<float2*>(memory) + threadIdx.x);
}

}  // namespace

void tile_gemm(const Queue& queue, const TileProduct& product, const TileWork& work) {
  SAPWOOD_CHECK(work.tile_bands == kWarps && work.tile_rows <= 8 * kFragments);
  SAPWOOD_CHECK(product.weights.output_order == nullptr ||
                (product.output.dtype == DType::kBF16 && product.weights.outputs % 2 == 0));
  Problem problem{product, work};
  // Two blocks to a multiprocessor, if they fit. Two stages are room enough for `finish`.
  const int fitting = (queue.max_shared_bytes / 2 - 1024) / problem.stage_bytes();
  problem.stages = std::clamp(std::min(fitting, product.weights.steps() + 1), 2, kMaxStages);
  const int runs = work.tiles != nullptr ? 1 : product.weights.members;
  launch(queue, tile_gemm_kernel,
         {dim3(work.max_items(product), runs), kThreads, problem.stages * problem.stage_bytes()},
         problem);
}

}  // namespace sapwood::cuda
