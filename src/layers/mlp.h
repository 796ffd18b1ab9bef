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

class Mlp {
 public:
  Mlp(const Builder& builder, const MlpSettings& settings);

  PendingProduct operator()(Step& step, const Normed& input) const;

 private:
  Linear gate_up_proj_;
  std::unique_ptr<ActivationOp> activation_;  // null if the product applies a gate
  Linear down_proj_;
  int inner_width_;
};

}  // namespace sapwood
