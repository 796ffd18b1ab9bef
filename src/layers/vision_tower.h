// The encoder of images. Like a model, it only enqueues ops, and a pass with an arena that only
// measures is a dry run.
#pragma once

#include <functional>
#include <memory>

#include "layers/arena.h"
#include "layers/builder.h"
#include "layers/vision_settings.h"

namespace sapwood {

// Some pictures, as one row for each patch. The patches of a cell are consecutive, and so are the
// cells of a window. All is in the back end's memory.
struct TowerInput {
  int patch_count = 0;
  const uint8_t* pixels = nullptr;
  const Patch* patches = nullptr;
  const Coordinates* coordinates = nullptr;
  Segments pictures;
  Segments windows;
};

class VisionTower {
 public:
  // Takes one merger's result, with a row for each cell, which lives only during the call.
  using Sink = std::function<void(int merger, Tensor features)>;

  // `op` must outlive the tower.
  static std::unique_ptr<VisionTower> load(const Builder& root, const VisionSettings& settings,
                                           int max_patches, const VisionOp& op,
                                           DType activation_dtype);
  virtual ~VisionTower() = default;

  virtual void forward(Arena& arena, const TowerInput& input, const Sink& sink) const = 0;
};

}  // namespace sapwood
