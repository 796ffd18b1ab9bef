// How a quantized matrix lies on the GPU. One layout serves every kernel.
//
// A band is 16 rows, a step 128 columns, and a tile one step of one band. Codes and scales are two
// arrays of tiles, [band][step]. With a gate, gate and up rows alternate. A tile's lines hold the
// band's even rows and then its odd ones, so that a matrix instruction gives a lane the sums of
// neighboring rows. tile_codec.cuh has the order of the bits in a line.
#pragma once

#include <cstdint>

#include "backend/cuda/kernels/queue.h"
#include "backend/cuda/kernels/rounded_rows.h"
#include "base/arithmetic.h"
#include "format/quantized.h"

namespace sapwood::cuda {

inline constexpr int kBandRows = 16;
inline constexpr int kSliceColumns = 16;  // what one matrix instruction takes

// Integers are centered on zero.
enum class TileCodes : uint8_t { kInt4, kTable4, kE2M1, kInt8, kE4M3 };

// The code of a checkpoint that a tile takes for zero.
constexpr int center_code(Element code) {
  return is_unsigned(code) ? 1 << (element_bits(code) - 1) : 0;
}

// A pair is a scale and an offset in bfloat16.
enum class TileScales : uint8_t {
  kNone,
  kGroups,   // a pair for each row and group of columns
  kBlocks,   // a pair for the even rows and one for the odd rows
  kColumns,  // a pair for each column; only `tile_gemm` reads these
  kE8M0,     // for 32 columns of a row, relative to the row's largest
  kE4M3,     // for 16 columns of a row
};

struct TileFormat {
  TileCodes codes = TileCodes::kInt4;
  TileScales scales = TileScales::kNone;
  int group_shift = 3;  // log2 of the slices that share a scale
  // E4M3 or I8, if `byte_gemm` can multiply the codes as they are by inputs of that type.
  Element rounded_inputs = Element::kNone;
  uint32_t table[2][4] = {};  // the low bytes and the high bytes of 16 bfloat16 values

  constexpr bool has_nibbles() const { return codes < TileCodes::kInt8; }
  constexpr bool has_byte_scales() const { return scales >= TileScales::kE8M0; }
  constexpr bool has_row_scales() const { return scales == TileScales::kNone || has_byte_scales(); }
  constexpr int step_groups() const { return kStepColumns / kSliceColumns >> group_shift; }

  // Of one tile; multiples of 16.
  constexpr int code_bytes() const { return kBandRows * kStepColumns / (has_nibbles() ? 2 : 1); }
  constexpr int scale_bytes() const {
    switch (scales) {
      case TileScales::kNone:
        return 0;
      case TileScales::kBlocks:
        return 16;
      case TileScales::kColumns:
        return 4 * kStepColumns;
      default:
        return kBandRows * step_groups() * (has_byte_scales() ? 1 : 4);
    }
  }
  constexpr int tile_bytes() const { return code_bytes() + scale_bytes(); }
};

// A stack of matrices of one shape: experts, heads, or just one. Each is padded to whole tiles.
// Padding columns are finite, and padding rows hold anything.
struct TiledMatrix {
  TileFormat format;
  uint8_t* codes = nullptr;
  uint8_t* scales = nullptr;
  float* row_scales = nullptr;  // multiply the sums; null unless the format has them
  int members = 1;
  int outputs = 0;
  int inputs = 0;
  bool gated = false;
  // As in a QuantizedWeight, or null. Only `tile_gemm` follows the second.
  const int32_t* input_order = nullptr;   // [members][inputs]
  const int32_t* output_order = nullptr;  // [outputs]

  // Of one member.
  constexpr int rows() const { return gated ? 2 * outputs : outputs; }
  constexpr int bands() const { return ceil_div(rows(), kBandRows); }
  constexpr int steps() const { return ceil_div(inputs, kStepColumns); }
  constexpr int64_t member_bytes() const {
    return int64_t{bands()} * steps() * format.tile_bytes();
  }
};

// Where the rows of one source go: to `first_row`, counted over all members with their padding, and
// with a gate to every other row from there on.
struct TilePlace {
  TiledMatrix matrix;
  int first_row = 0;

  constexpr TilePlace skip(int rows) const {
    return {matrix, first_row + rows * (matrix.gated ? 2 : 1)};
  }
};

// `fields` are in the GPU's memory.
void pack_tiles(const Queue& queue, const WeightFormat& format, const FieldPointers& fields,
                int rows, const TilePlace& place);

}  // namespace sapwood::cuda
