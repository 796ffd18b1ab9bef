// Gives the features of pictures: from a cache on the device, or else by running the tower.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "exec/courier.h"
#include "exec/images/feature_cache.h"
#include "layers/vision_tower.h"
#include "step/picture.h"

namespace sapwood {

// Consecutive tokens of a picture.
struct PicturePiece {
  const Picture* picture = nullptr;
  int first = 0;
  int count = 0;
};

class PictureEncoder {
 public:
  // Loads the tower. `allocate` follows once the back end has finished loading.
  PictureEncoder(Backend& backend, const Builder& builder, const VisionSettings& settings,
                 const VisionOp& op);
  void allocate(MemoryPlan& memory, std::optional<int> cache_tokens);

  // Enqueues what writes the features of the pieces to `output`, one after the other.
  void fetch(std::span<const PicturePiece> pieces, Tensor output);
  void forget() { cache_ = FeatureCache(pool_.rows); }

 private:
  struct Sizes;
  struct Message;

  Sizes measure(std::span<const Picture* const> pictures) const;
  int write_pictures(std::span<const Picture* const> pictures, const Message& message);
  void fetch_together(std::span<const PicturePiece> pieces, Tensor output);

  Backend& backend_;
  const VisionSettings& settings_;
  const VisionOp& op_;
  int step_tokens_;
  int pass_tokens_;  // that the tower takes at once
  std::unique_ptr<VisionTower> tower_;

  Allocation activations_;
  Allocation pool_memory_;
  Tensor pool_;  // [rows of the cache, feature_width]
  FeatureCache cache_{0};
  std::optional<Courier> courier_;
};

}  // namespace sapwood
