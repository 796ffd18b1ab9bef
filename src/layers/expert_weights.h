// Finds a layer's experts in a checkpoint, which may store them in one of three ways:
//
//   apart       experts.<n>.{gate,up,down}_proj.weight   [output, input]
//   stacked     experts.{gate_up,down}_proj              [expert, output, input], gate before up
//   transposed  experts.{gate_up,down}_proj              [expert, input, output], gate and up mixed
#pragma once

#include <vector>

#include "layers/builder.h"
#include "layers/moe_settings.h"

namespace sapwood {

struct LayerExperts {
  // The routed experts, then the parts of the shared one. An activation works on each inner column
  // alone, so cutting a wide expert into narrow ones, the last padded with zeros, changes nothing.
  std::vector<ExpertWeights> together;
  // Or the shared one is here, whole, because it is in another format than the routed ones, or
  // because ranks divide it, or adapters change experts.
  std::vector<ExpertWeights> apart;
  Portion routed;  // which of the layer's routed experts this rank has
  Portion inner;   // and which of their inner columns
  // E4M3 or E2M1, if the checkpoint means the routed ones' inputs to be rounded to that.
  Element input_code = Element::kNone;
  Portion shared_inner{};  // its columns of a shared expert that is apart
};

LayerExperts find_experts(const Builder& builder, const MoeSettings& settings);

// The biases of transposed experts, in the order that ExpertsSpec wants.
const float* load_projection_bias(const Builder& builder, const MoeSettings& settings,
                                  Portion routed, Portion inner);
const float* load_down_bias(const Builder& builder, const MoeSettings& settings, Portion routed);

}  // namespace sapwood
