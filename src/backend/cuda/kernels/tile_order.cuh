// The order in which blocks take the tiles of a large product.
#pragma once

namespace sapwood::cuda {

// The row tile and the column tile of item `index`. Neighboring items take a strip of `height` row
// tiles through all columns, and so share both operands in L2.
__device__ inline int2 place_in_strips(int index, int row_tiles, int column_tiles, int height) {
  const int strip_start = index / (height * column_tiles) * height;
  const int strip_height = min(height, row_tiles - strip_start);
  const int within = index - strip_start * column_tiles;
  return {strip_start + within % strip_height, within / strip_height};
}

}  // namespace sapwood::cuda
