// The kernels that read a tiled matrix. Widths of inputs are multiples of 8.
#pragma once

#include "backend/cuda/kernels/moe.h"
#include "backend/cuda/kernels/tiles.h"
#include "ops/linear.h"

namespace sapwood::cuda {

// The first two go with a gated matrix.
enum class Nonlinearity : uint8_t { kSwiglu, kGeluTanh, kRelu2, kNone };

struct TileProduct : LinearArguments {
  TiledMatrix weights;
  const float* bias = nullptr;  // [members, projections, outputs]
  Nonlinearity nonlinearity = Nonlinearity::kNone;
  Activation swiglu;
};

// As EmbeddingOp.
void embed_tiles(const Queue& queue, const TiledMatrix& table, float scale, const TokenId* tokens,
                 Tensor output);

// A whole linear layer in one launch, for a few rows.
bool tile_gemv_fits(const Queue& queue, const TiledMatrix& weights, int rows);
void tile_gemv(const Queue& queue, const TileProduct& product);

// A layer's experts in two launches, reading an expert once for each token that has it. `up` takes
// the tokens and gives a row for each pair. `down` takes those and gives their weighted sums.
bool tile_gemv_fits(const Queue& queue, const TiledMatrix& up, const TiledMatrix& down, int tokens,
                    int slots);
void tile_gemv(const Queue& queue, const TileProduct& up, const TileProduct& down, Routing routing,
               int slots);

// Writes the input after its norm, in the weights' order, as bfloat16. Member m of a stack has the
// m-th run of columns.
void arrange_inputs(const Queue& queue, const TileProduct& product, Tensor output);
// The same into the sorted rows of experts. The input has a row for each token, or sorted rows too.
void arrange_inputs(const Queue& queue, const TileProduct& product, Routing routing,
                    const SortedPairs& sorted, bool is_sorted, Tensor output);

// Whether `byte_gemm` lets the tensor cores sum several steps, which is faster still while the
// inputs keep their scales.
constexpr bool sums_in_place(const TileFormat& format) {
  return format.rounded_inputs == Element::kE4M3 && format.scales == TileScales::kNone;
}

// Rounds each row of the input, after its norm. With `pair_rows`, it goes to the rows of its pairs.
void round_inputs(const Queue& queue, const TileProduct& product, const int32_t* pair_rows,
                  const RoundedRows& output);

// How a large product is cut into the items that blocks work on.
struct TileWork {
  int tile_rows = 0;   // of the input; a multiple of 16
  int tile_bands = 0;  // of the weights
  // Runs of steps that are summed apart. Split s writes to rows from s * input.rows on.
  int splits = 1;
  // For experts, the tiles of SortedPairs. Without them, member m of a stack has the m-th run of
  // columns of the input and of the output.
  const RowTile* tiles = nullptr;
  const int32_t* tile_count = nullptr;
  int max_tiles = 0;

  constexpr int column_tiles(const TiledMatrix& weights) const {
    return ceil_div(weights.bands(), tile_bands);
  }
  constexpr int max_items(const TileProduct& product) const {
    return (tiles != nullptr ? max_tiles : ceil_div(product.input.rows, tile_rows)) *
           column_tiles(product.weights) * splits;
  }
};

// The next two take bfloat16 inputs with no norm and no order. The first runs anywhere, on
// anything.
inline constexpr TileWork kLargestPortableWork{.tile_rows = 64, .tile_bands = 8};
void tile_gemm(const Queue& queue, const TileProduct& product, const TileWork& work);

// Hopper's three write vectors, to outputs that `has_vector_output` accepts.
inline constexpr TileWork kLargestHopperWork{.tile_rows = 128, .tile_bands = 16};
void hopper_tile_gemm(const Queue& queue, const TileProduct& product, const TileWork& work);

// Only dense, and only in these tiles, with any splits.
inline constexpr TileWork kTallWork{.tile_rows = 256, .tile_bands = 16};
void tall_tile_gemm(const Queue& queue, const TileProduct& product, const TileWork& work);

// Tiles have 8 or 16 bands, or 12 if `sums_in_place`, and 128 rows, or 256 for a cluster of two
// blocks. A gated product in tiles of 16 bands can round its output for the next product, and then
// writes only that.
void byte_gemm(const Queue& queue, const TileProduct& product, const TileWork& work,
               const RoundedRows& input, const RoundedRows& rounded_output = {});

inline bool has_vector_output(const TiledMatrix& weights, const Tensor& output) {
  return output.columns % 8 == 0 && output.stride % 8 == 0 &&
         reinterpret_cast<uintptr_t>(output.data) % 16 == 0 &&
         (output.dtype == DType::kBF16 || !weights.gated);
}

// Completes a product from the bare sums of its splits, float32 [splits * rows, 16 * bands].
void join_splits(const Queue& queue, const TileProduct& product, Tensor sums);

}  // namespace sapwood::cuda
