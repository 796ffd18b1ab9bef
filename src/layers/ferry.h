// Takes the tokens of an attention group to the ranks that hold a sublayer's weights, and brings
// back the sum of their results.
//
// The ranks of a group have the same rows, so each sends a slice of them. Its term of the
// sublayer's output is then complete in that slice, and zero elsewhere.
#pragma once

#include <functional>

#include "layers/builder.h"
#include "layers/round_trip.h"

namespace sapwood {

class Ferry {
 public:
  // Writes this rank's answers to the tokens that came to it.
  using Work = std::function<void(const RoutedTokens& tokens, Tensor answers)>;

  // If not, every rank of a stage has every token already.
  static bool serves_experts(const Mesh& mesh) {
    return mesh.attention_groups > 1 ||
           (mesh.is_divided() && mesh.traffic.dispatch != Dispatch::kGather);
  }

  // Whether a rank's experts get slots that are not theirs. With all-to-all dispatch, even a rank
  // that has every expert gets places that no token took.
  static bool leaves_gaps(const Mesh& mesh) {
    return mesh.is_divided() &&
           (mesh.expert_groups > 1 || mesh.traffic.dispatch != Dispatch::kGather);
  }

  // With exact counts, the host reads them in every layer.
  static bool can_be_captured(const Mesh& mesh) {
    return !mesh.is_divided() || mesh.traffic.dispatch != Dispatch::kExactCounts;
  }

  // For a dense network, which needs every token on every rank.
  Ferry(const Builder& builder, int width);
  // `code` is what rows are quantized to on their way, if anything.
  Ferry(const Builder& builder, int width, const RouteSpec& route, Element code);

  // `output` is float32 [tokens, width].
  void deliver(Step& step, const RoutedTokens& tokens, const Work& work, Tensor output,
               bool accumulate) const;

 private:
  Dispatch choose_dispatch(const JointPass& pass) const;
  RoutedTokens part_of(const Step& step, const RoutedTokens& tokens, Portion part) const;

  Dispatch dispatch_;
  Waybill waybill_;
};

}  // namespace sapwood
