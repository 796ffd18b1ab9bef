// The passes over rows around products with tiles, and lookups in them. All are bound by memory
// bandwidth, or at small batches by the latency of a launch. Those that lie between two products
// release the second before they wait for the first, so that it can fetch weights meanwhile.
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/tile_product.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kMaxTileBytes = 2560;
constexpr int kFewRegisters = 32;  // so that a block fits beside one of a product

// A warp decodes a whole tile, for the sake of one line. Byte scales leave values exact, and pairs
// are applied in float32.
__global__ void embed_kernel(const __grid_constant__ TiledMatrix table, float scale,
                             const TokenId* tokens, Tensor output) {
  __shared__ uint4 tiles[kWarps][kMaxTileBytes / 16];
  take_turn();
  const int row = tokens[blockIdx.x];
  const int step = blockIdx.y * kWarps + warp_index();
  const int32_t* order = table.input_order;
  if (step >= table.steps()) {
    return;
  }
  const uint32_t tile = shared_address(tiles[warp_index()]);
  TileCopier copier(table);
  copier.seek(row / kBandRows, step);
  copier.copy_next(tile, table.format.code_bytes());
  commit_copies();
  scale *= value_or(find_row_scale(table, 0, row), 1);
  await_copies<0>();
  __syncwarp();
  HalfTile slices[2];
  const TileFormat& format = table.format;
  const uint32_t scales = tile + format.code_bytes();
  const bool has_pairs = !format.has_row_scales();
  with_codec(format, [&]<class Codec>(Codec) {
    for (int half = 0; half < 2; ++half) {
      has_pairs ? Codec::Unscaled::decode(format, tile, scales, half, slices[half])
                : Codec::decode(format, tile, scales, half, slices[half]);
    }
  });
  __syncwarp();
  auto* duos = reinterpret_cast<uint32_t*>(tiles[warp_index()]);  // in place of the codes
  if (lane_index() / 4 == row % kBandRows / 2) {
#pragma unroll
    for (int slice = 0; slice < 8; ++slice) {
      const uint4 values = slices[slice / 4][slice % 4];
      duos[8 * slice + lane_index() % 4] = row % 2 == 0 ? values.x : values.y;
      duos[8 * slice + 4 + lane_index() % 4] = row % 2 == 0 ? values.z : values.w;
    }
  }
  __syncwarp();
  for (int index = lane_index(); index < kStepColumns; index += kWarpSize) {
    if (const int column = step * kStepColumns + index; column < table.inputs) {
      const float2 values = unpack_pair(duos[index / 2]);
      const int offset = pair_offset(format, row, index / kSliceColumns >> format.group_shift);
      const float2 pair =
          has_pairs ? unpack_pair(load_shared<uint32_t>(scales + offset)) : float2{1, 0};
      row_of<float>(output, blockIdx.x)[order != nullptr ? order[column] : column] =
          ((index % 2 == 0 ? values.x : values.y) * pair.x + pair.y) * scale;
    }
  }
}

__device__ float norm_factor(const Norm& norm, float squares, int columns) {
  return norm ? rsqrtf(block_reduce(squares, Sum{}) / columns + norm.epsilon) : 1;
}

// With experts, a block takes a pair. Without, it takes a member's columns of a row.
struct Pairs {
  const int32_t* experts = nullptr;
  const int32_t* rows = nullptr;
  int first_expert = 0;
  int slots = 0;  // 0: the input is sorted
};

// `input` has the columns of one member. The second pass finds them in L1.
__global__ void __maxnreg__(kFewRegisters)
    arrange_kernel(Tensor input, Norm norm, const int32_t* order, Pairs pairs, Tensor output) {
  release_successor();
  if (norm && threadIdx.x == 0 && blockIdx.x == 0) {
    prefetch_to_l2(norm.scale, input.columns * sizeof(float));
  }
  await_inputs();
  int member = blockIdx.y;
  int source = blockIdx.x;
  int target = blockIdx.x;
  if (pairs.experts != nullptr) {
    member = pairs.experts[blockIdx.x] - pairs.first_expert;
    target = pairs.rows[blockIdx.x];
    source = pairs.slots > 0 ? blockIdx.x / pairs.slots : target;
  }
  if (target == kNoExpert) {
    return;
  }
  const int skipped = blockIdx.y * input.columns;
  const float* floats = row_of<float>(input, source) + skipped;
  float squares = 0;
#pragma unroll 4
  for (int column = 4 * threadIdx.x; norm && column < input.columns; column += 4 * kThreads) {
    squares += sum_of_squares(vector_at<float4>(floats + column));
  }
  const float factor = norm_factor(norm, squares, input.columns);
  const auto value_at = [&](int column) {
    return norm ? floats[column] * __ldg(norm.scale + column)
                : __bfloat162float(row_of<Bf16>(input, source)[skipped + column]);
  };
#pragma unroll 2
  for (int column = 4 * threadIdx.x; column < input.columns; column += 4 * kThreads) {
    float4 values;
    if (order != nullptr) {
      const int4 inputs = __ldg(&vector_at<int4>(order + member * input.columns + column));
      values = {value_at(inputs.x), value_at(inputs.y), value_at(inputs.z), value_at(inputs.w)};
    } else {
      values = vector_at<float4>(floats + column) * __ldg(&vector_at<float4>(norm.scale + column));
    }
    vector_at<uint2>(row_of<Bf16>(output, target) + skipped + column) = pack_four(values * factor);
  }
}

// Eight values of the block's row, times the norm's scale; zeros beyond the row's end.
__device__ void load_duos(const Tensor& input, const Norm& norm, int column, float2* duos,
                          float& squares) {
  float4 halves[2] = {};
  if (column < input.columns && norm) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto values = vector_at<float4>(row_of<float>(input, blockIdx.x) + column + 4 * half);
      squares += sum_of_squares(values);
      halves[half] = values * __ldg(&vector_at<float4>(norm.scale + column + 4 * half));
    }
  } else if (column < input.columns) {
    const auto words = vector_at<uint4>(row_of<Bf16>(input, blockIdx.x) + column);
    halves[0] = unpack_four({words.x, words.y});
    halves[1] = unpack_four({words.z, words.w});
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    duos[2 * half] = {halves[half].x, halves[half].y};
    duos[2 * half + 1] = {halves[half].z, halves[half].w};
  }
}

// A thread takes a slice, and eight threads a step. A norm's 1 / rms changes only the scales, so
// one pass is enough. With `shares_scales`, all steps that the block takes at once have the same.
__global__ void __launch_bounds__(kThreads)
    round_kernel(Tensor input, Norm norm, const int32_t* pair_rows, int slots, bool shares_scales,
                 RoundedRows output) {
  extern __shared__ float step_scales[];
  release_successor();
  await_inputs();
  const auto target_row = [&](int slot) -> int {
    return pair_rows != nullptr ? pair_rows[blockIdx.x * slots + slot] : blockIdx.x;
  };
  const int width = output.steps * kStepColumns;
  float squares = 0;
  for (int first = 0; first < width; first += kSliceColumns * kThreads) {
    const int column = first + kSliceColumns * threadIdx.x;
    float2 duos[8];
    load_duos(input, norm, column, duos, squares);
    load_duos(input, norm, column + 8, duos + 4, squares);
    float largest = 0;
#pragma unroll
    for (const float2 values : duos) {
      largest = fmaxf(largest, fmaxf(fabsf(values.x), fabsf(values.y)));
    }
    const Rounding rounding(output.element, shares_scales ? block_reduce(largest, Max{})
                                                          : warp_reduce<1, 8>(largest, Max{}));
    if (column < width) {
      const uint4 codes{rounding.word(duos[0], duos[4]), rounding.word(duos[1], duos[5]),
                        rounding.word(duos[2], duos[6]), rounding.word(duos[3], duos[7])};
      for (int slot = 0; slot < slots; ++slot) {
        if (const int64_t row = target_row(slot); row >= 0) {
          vector_at<uint4>(output.codes + row * width + column) = codes;
        }
      }
      step_scales[column / kStepColumns] = rounding.scale();
    }
  }
  const float factor = norm_factor(norm, squares, input.columns);
  __syncthreads();
  for (int index = threadIdx.x; index < slots * output.steps; index += kThreads) {
    const int step = index % output.steps;
    if (const int row = target_row(index / output.steps); row >= 0) {
      scales_of(output)[output.scale_index(row, step)] = step_scales[step] * factor;
    }
  }
}

__global__ void __maxnreg__(kFewRegisters)
    join_kernel(const __grid_constant__ TileProduct product, Tensor sums) {
  release_successor();
  const int row = 4 * (blockIdx.y * kThreads + threadIdx.x);
  const RowTerms low = RowTerms::of(product, 0, row);
  const RowTerms high = RowTerms::of(product, 0, row + 2);
  await_inputs();
  if (row >= sums.columns) {
    return;
  }
  float4 total{};
#pragma unroll 4
  for (int source = blockIdx.x; source < sums.rows; source += gridDim.x) {
    total = total + __ldcg(&vector_at<float4>(row_of<float>(sums, source) + row));
  }
  const int64_t start = blockIdx.x * product.output.stride;
  store_row_pair(product, start, row, low.apply(total.x, total.y));
  store_row_pair(product, start, row + 2, high.apply(total.z, total.w));
}

// A large batch is better off with L1 than with room for the next kernel.
Grid row_grid(const Queue& queue, int rows, int shared_bytes) {
  return {dim3(rows), kThreads, shared_bytes, rows <= 2 * queue.multiprocessors};
}

}  // namespace

void embed_tiles(const Queue& queue, const TiledMatrix& table, float scale, const TokenId* tokens,
                 Tensor output) {
  SAPWOOD_CHECK(table.format.tile_bytes() <= kMaxTileBytes);
  launch(queue, embed_kernel, {dim3(output.rows, ceil_div(table.steps(), kWarps)), kThreads}, table,
         scale, tokens, output);
}

void arrange_inputs(const Queue& queue, const TileProduct& product, Tensor output) {
  const TiledMatrix& weights = product.weights;
  SAPWOOD_CHECK(product.norm || weights.input_order != nullptr);
  Grid grid = row_grid(queue, output.rows, 0);
  grid.blocks.y = weights.members;
  launch(queue, arrange_kernel, grid, product.input.column_range(0, weights.inputs), product.norm,
         weights.input_order, {}, output);
}

void arrange_inputs(const Queue& queue, const TileProduct& product, Routing routing,
                    const SortedPairs& sorted, bool is_sorted, Tensor output) {
  SAPWOOD_CHECK(product.weights.input_order != nullptr);
  const Pairs pairs{routing.experts, sorted.rows, sorted.held.first,
                    is_sorted ? 0 : sorted.pairs / product.input.rows};
  launch(queue, arrange_kernel, row_grid(queue, sorted.pairs, 0), product.input, product.norm,
         product.weights.input_order, pairs, output);
}

void round_inputs(const Queue& queue, const TileProduct& product, const int32_t* pair_rows,
                  const RoundedRows& output) {
  const Tensor& input = product.input;
  launch(queue, round_kernel, row_grid(queue, input.rows, output.steps * sizeof(float)), input,
         product.norm, pair_rows, output.rows / input.rows,
         product.norm && sums_in_place(product.weights.format), output);
}

void join_splits(const Queue& queue, const TileProduct& product, Tensor sums) {
  const dim3 blocks(product.output.rows, ceil_div(sums.columns, 4 * kThreads));
  launch(queue, join_kernel, {blocks, kThreads}, product, sums);
}

}  // namespace sapwood::cuda
