// The feed-forward sublayer of a model that has experts in some layers and not in others.
#pragma once

#include <variant>

#include "layers/mlp.h"
#include "layers/moe.h"

namespace sapwood {

using FeedForwardSettings = std::variant<MlpSettings, MoeSettings>;

class PendingFeedForward final : public Pending {
 public:
  using Either = std::variant<PendingMlp, PendingExperts>;

  explicit PendingFeedForward(Either pending) : pending_(std::move(pending)) {}

  void finish(Step& step, Tensor output, bool accumulate) const override;

 private:
  Either pending_;
};

class FeedForward {
 public:
  FeedForward(const Builder& builder, const FeedForwardSettings& settings);

  PendingFeedForward operator()(Step& step, const Normed& input) const;

 private:
  std::variant<Mlp, Moe> sublayer_;
};

}  // namespace sapwood
