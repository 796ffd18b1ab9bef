// Turns the fields of any format into tiles, one block for each row. It keeps ahead of the link
// that brings the fields.
#include <cuda_fp16.h>

#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/tile_codec.cuh"
#include "format/e4m3.h"

namespace sapwood::cuda {
namespace {

constexpr int kThreads = 128;

struct SourceField {
  const uint8_t* data;
  int row_bytes;
  int block_columns;
  Element element;

  __device__ const uint8_t* row() const { return data + blockIdx.x * row_bytes; }
  __device__ int byte_at(int column) const { return row()[column / block_columns]; }

  __device__ float at(int column, float absent) const {
    const int index = column / block_columns;
    switch (element) {
      case Element::kNone:
        return absent;
      case Element::kF32:
        return reinterpret_cast<const float*>(row())[index];
      case Element::kBF16:
        return reinterpret_cast<const Bf16*>(row())[index];
      case Element::kF16:
        return reinterpret_cast<const __half*>(row())[index];
      case Element::kE4M3:
        return (row()[index] & 0x7f) == 0x7f ? NAN : e4m3_to_float(row()[index]);
      case Element::kE8M0:
        return power_of_two(row()[index]);
      default:
        return is_unsigned(element) ? row()[index] : static_cast<int8_t>(row()[index]);
    }
  }

  __device__ static float power_of_two(int byte) {
    return byte == 255 ? NAN : __int_as_float(byte == 0 ? 1 << 22 : byte << 23);
  }
};

struct Source {
  SourceField codes, scales, zeros, offsets, super_scales, super_offsets;
  int zero;
  int center;  // the code that a tile takes for 0
  int spare;   // how far codes that are narrower than a tile's can move either way

  // Of a centered code.
  __device__ __noinline__ float2 scale_and_offset(int column) const {
    const float scale = scales.at(column, 1) * super_scales.at(column, 1);
    return {scale, offsets.at(column, 0) * super_offsets.at(column, 1) +
                       (center - zeros.at(column, zero)) * scale};
  }

  // The whole steps of an offset go into the codes, where they are not rounded.
  __device__ int code_shift(int column) const {
    if (spare == 0) {
      return 0;
    }
    const auto [scale, offset] = scale_and_offset(column);
    return scale == 0 ? 0 : max(-spare, min(spare, __float2int_rn(offset / scale)));
  }

  // What a tile stores. The offset follows the rounding of the scale, whose error is then least
  // where values are small.
  __device__ float2 pair(int column) const {
    const auto [scale, offset] = scale_and_offset(column);
    const float rounded = __bfloat162float(__float2bfloat16(scale));
    return {rounded, scale == 0 ? offset : (offset / scale - code_shift(column)) * rounded};
  }
};

template <class Codes>
__device__ void pack_codes(const Source& source, const TiledMatrix& matrix, int row, int raise) {
  constexpr bool kNibbles = Codes::kDuos == 4;
  constexpr int kVectorColumns = 8 * Codes::kDuos;
  constexpr int kTileVectors = kStepColumns / kVectorColumns;
  const uint8_t* stored = source.codes.row();
  for (int word = threadIdx.x; word < 4 * kTileVectors * matrix.steps(); word += kThreads) {
    const int vector = word / 4;
    uint32_t bits = 0;
#pragma unroll
    for (int index = 0; index < 2 * Codes::kDuos; ++index) {
      const int column = vector * kVectorColumns + index / 2 * 8 + word % 4 * 2 + index % 2;
      if (column < matrix.inputs) {
        const int code = kNibbles ? stored[column / 2] >> index % 2 * 4 & 15 : stored[column];
        bits |= Codes::place(code - source.center + source.code_shift(column) + raise, index / 2,
                             index % 2);
      }
    }
    const int64_t tile = int64_t{row / kBandRows} * matrix.steps() + vector / kTileVectors;
    const int offset = kNibbles ? nibble_vector_offset(line_of(row), vector % kTileVectors)
                                : byte_vector_offset(line_of(row), vector % kTileVectors);
    vector_at<uint32_t>(matrix.codes + tile * matrix.format.code_bytes() + offset + word % 4 * 4) =
        bits;
  }
}

// Calls `store(the tile's scales, group in the tile, a column of the group)` for all groups of a
// row. Groups of padding take after the last column.
template <class Store>
__device__ void for_each_group(const TiledMatrix& matrix, int row, int step_groups, Store store) {
  for (int group = threadIdx.x; group < matrix.steps() * step_groups; group += kThreads) {
    const int64_t tile = int64_t{row / kBandRows} * matrix.steps() + group / step_groups;
    store(matrix.scales + tile * matrix.format.scale_bytes(), group % step_groups,
          min(group * (kStepColumns / step_groups), matrix.inputs - 1));
  }
}

__device__ void pack_pairs(const Source& source, const TiledMatrix& matrix, int row) {
  const TileScales kind = matrix.format.scales;
  const int band_row = row % kBandRows;
  if (band_row >= (kind == TileScales::kGroups ? kBandRows : kind == TileScales::kBlocks ? 2 : 1)) {
    return;
  }
  const int groups = kind == TileScales::kColumns ? kStepColumns : matrix.format.step_groups();
  for_each_group(matrix, row, groups, [&](uint8_t* scales, int group, int column) {
    const float2 pair = source.pair(column);
    if (kind == TileScales::kColumns) {
      vector_at<Bf16>(scales + ColumnScales::scale_offset(group)) = pair.x;
      vector_at<Bf16>(scales + ColumnScales::scale_offset(group) + 8) = pair.y;
    } else {
      vector_at<uint32_t>(scales + pair_offset(matrix.format, row, group)) =
          pack_pair(pair.x, pair.y);
    }
  });
}

// Both return the row's scale.
__device__ float pack_e8m0(const Source& source, const TiledMatrix& matrix, int row) {
  int largest = 0;
  for_each_group(matrix, row, 4, [&](uint8_t*, int, int column) {
    largest = max(largest, source.scales.byte_at(column));
  });
  largest = block_reduce(largest, Max{});
  for_each_group(matrix, row, 4, [&](uint8_t* scales, int group, int column) {
    scales[E8M0Scales::scale_offset(row % kBandRows, group)] =
        max(0, source.scales.byte_at(column) - largest + E8M0Scales::kLargestByte);
  });
  return SourceField::power_of_two(largest) * source.super_scales.at(0, 1);
}

__device__ float pack_e4m3(const Source& source, const TiledMatrix& matrix, int row) {
  for_each_group(matrix, row, 8, [&](uint8_t* scales, int group, int column) {
    scales[E4M3Scales::scale_offset(row % kBandRows, group)] = source.scales.byte_at(column);
  });
  return E4M3Scales::kRowFactor * source.super_scales.at(0, 1);
}

__global__ void pack_kernel(const __grid_constant__ Source source,
                            const __grid_constant__ TilePlace place) {
  take_turn();
  const TiledMatrix& matrix = place.matrix;
  const int row = place.skip(blockIdx.x).first_row;
  if (matrix.format.codes == TileCodes::kInt4) {
    pack_codes<Int4Codes>(source, matrix, row, 8);
  } else if (matrix.format.codes == TileCodes::kTable4) {
    pack_codes<Table4Codes>(source, matrix, row, 0);
  } else if (matrix.format.codes == TileCodes::kE2M1) {
    pack_codes<E2M1Codes>(source, matrix, row, 0);
  } else {
    pack_codes<ByteCodes>(source, matrix, row, 0);
  }
  if (!matrix.format.has_row_scales()) {
    pack_pairs(source, matrix, row);
    return;
  }
  const TileScales kind = matrix.format.scales;
  const float scale = kind == TileScales::kE8M0   ? pack_e8m0(source, matrix, row)
                      : kind == TileScales::kE4M3 ? pack_e4m3(source, matrix, row)
                                                  : source.scale_and_offset(0).x;
  if (threadIdx.x == 0) {
    matrix.row_scales[row] = scale;
  }
}

}  // namespace

void pack_tiles(const Queue& queue, const WeightFormat& format, const FieldPointers& fields,
                int rows, const TilePlace& place) {
  const int width = place.matrix.inputs;
  const auto field = [&](Field name) {
    const auto grid = format.grid(name);
    return SourceField{fields[name], static_cast<int>(format.row_bytes(name, width)),
                       static_cast<int>(grid.block_columns(width)), grid.element};
  };
  const int center = center_code(format.code);
  const bool can_shift = format.offsets && is_unsigned(format.code);
  const Source source{
      .codes = field(Field::kCodes),
      .scales = field(Field::kScales),
      .zeros = field(Field::kZeros),
      .offsets = field(Field::kOffsets),
      .super_scales = field(Field::kSuperScales),
      .super_offsets = field(Field::kSuperOffsets),
      .zero = format.zero,
      .center = center,
      .spare = can_shift ? (format.has_nibbles() ? 8 : 128) - center : 0,
  };
  launch(queue, pack_kernel, {dim3(rows), kThreads}, source, place);
}

}  // namespace sapwood::cuda
