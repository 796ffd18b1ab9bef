// Chooses the tiles for a quantized format, and loads weights into them.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "backend/cuda/context.h"
#include "backend/cuda/kernels/tiles.h"

namespace sapwood::cuda {

struct TiledWeights : Matrix {
  // "int4 tiles, scales per 128"
  std::string description() const;

  TiledMatrix tiles;
  Gate gate = Gate::kNone;
  bool is_ordered = false;  // in its inputs; a device that only plans has no pointer to show it
  Buffer memory;
};

// How parts, all of one format, make a stack of equal members.
struct Stacking {
  int members = 1;
  bool gated = false;  // each member is a gate and an up projection
  MatrixKind kind = MatrixKind::kDense;
  bool allows_column_scales = false;
};

// Null if the parts are plain, or have blocks that no tile can hold.
std::shared_ptr<TiledWeights> load_tiles(Context& context, std::span<const WeightSource> parts,
                                         const Stacking& stacking);

}  // namespace sapwood::cuda
