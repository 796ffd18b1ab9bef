// Describes a tiled matrix to Hopper's copy engine.
#pragma once

#include "backend/cuda/kernels/tensor_map.h"
#include "backend/cuda/kernels/tiles.h"

namespace sapwood::cuda {

// A copy brings one step of `box_bands` bands, as they lie. Its row is the first band, counted over
// all members, and its column is `tile_column`.
inline CUtensorMap make_tile_map(const TiledMatrix& matrix, const uint8_t* tiles, int tile_bytes,
                                 int box_bands) {
  if (tile_bytes == 0) {
    return {};
  }
  return make_word_map(tiles, matrix.members * matrix.bands(), matrix.steps() * tile_bytes / 8,
                       box_bands, tile_bytes / 8);
}

constexpr int tile_column(int step, int tile_bytes) {
  return step * (tile_bytes / 8);
}

}  // namespace sapwood::cuda
