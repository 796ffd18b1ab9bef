// Brings pictures into steps. Before the model runs, it stages the features of the step's picture
// tokens, however the scheduler has cut the prompts, and the coordinates of all tokens up to a
// prompt's last picture. What follows that picture is only shifted, by an amount that the device
// keeps for each slot, so decoding stays in graphs and may speculate.
#pragma once

#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "exec/images/picture_encoder.h"
#include "exec/packing.h"
#include "layers/step_images.h"

namespace sapwood {

class ImageFeed final : public StepImages {
 public:
  // Comes right after the decoder is built, whose rotaries are then the only ones. `allocate`
  // follows once the back end has finished loading. A stage whose `first_layer` comes after all
  // that get features needs only the coordinates, and has no tower.
  ImageFeed(Backend& backend, const Builder& builder, Assembly& assembly, VisionSettings settings,
            int first_layer);
  void allocate(MemoryPlan& memory, int slots, std::optional<int> cache_tokens);

  // Trusts nothing that is on the device: for when the weights or the memory have changed.
  void forget();

  // The pictures must live until the next `open` returns.
  void attach(RequestId request, const PromptPictures& pictures);

  // The model's pass over the plan lies between these two.
  void open(const StepPlan& plan, const PackedStep& packed);
  void close();
  bool fits_graph() const { return coordinates_ == nullptr && picture_tokens_.empty(); }

  bool rotate(RotaryId rotary, const Batch& batch, int first_token, Tensor angles) const override;
  void insert(int layers_done, int first_token, Tensor stream) const override;

 private:
  struct Layout;

  void place_pieces(const StepRow& row, int first_token, const PromptPictures& pictures,
                    Layout& layout) const;
  void place_coordinates(const StepRow& row, int first_token, const PromptPictures& pictures,
                         Layout& layout);
  void send(const Layout& layout);

  Backend& backend_;
  const VisionSettings settings_;
  int step_tokens_;
  std::unique_ptr<VisionOp> op_;
  std::optional<PictureEncoder> encoder_;
  std::vector<TurnAxes> rotaries_;  // by RotaryId; none if positions have one axis
  std::unordered_map<int64_t, const PromptPictures*> attached_;

  Allocation feature_memory_;
  Tensor features_;  // [step_tokens, feature_width]
  std::optional<Courier> courier_;
  std::vector<int32_t> shifts_;  // by slot, as on the device
  bool are_shifts_stale_ = false;

  // Of the open step. The pointers are to the device.
  const Coordinates* coordinates_ = nullptr;
  const int32_t* picture_rows_ = nullptr;  // of activations, for each row of `features_`
  std::vector<int32_t> picture_tokens_;    // the same on the host, where they rise
};

}  // namespace sapwood
