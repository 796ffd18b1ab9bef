// The dense feed-forward sublayer: down(gate(x) * up(x)), or down(activation(up(x))).
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "layers/linear.h"

namespace sapwood {

struct MlpSettings {
  int width = 0;
  int inner_width = 0;
  Gate gate = Gate::kSilu;
  std::optional<Activation> activation;  // in place of `gate`; an ungated one has only `up_proj`
  std::vector<std::string> gate_up_modules = {"gate_proj", "up_proj"};
  bool bias = false;  // only with an `activation`
};

class Ferry;
class Mlp;

class PendingMlp final : public Pending {
 public:
  PendingMlp(const Mlp& mlp, Tensor rows) : mlp_(mlp), rows_(rows) {}

  void finish(Step& step, Tensor output, bool accumulate) const override;

 private:
  const Mlp& mlp_;
  Tensor rows_;  // the inner ones, or the normed input if it has yet to travel
};

// All ranks of a stage divide it, whichever attention group they are in, unless it has adapters.
class Mlp {
 public:
  Mlp(const Builder& builder, const MlpSettings& settings);

  PendingMlp operator()(Step& step, const Normed& input) const;

 private:
  friend PendingMlp;

  // `activation` is what the first product cannot apply itself.
  Mlp(const Builder& builder, const MlpSettings& settings, std::optional<Activation> activation);

  Tensor inner_rows(Step& step, const Normed& input) const;

  Linear gate_up_proj_;
  std::unique_ptr<ActivationOp> activation_;  // null if the product applies a gate
  Linear down_proj_;
  int inner_width_;
  // Only if several attention groups share it.
  std::unique_ptr<NormOp> norm_;
  std::shared_ptr<const Ferry> ferry_;
};

}  // namespace sapwood
