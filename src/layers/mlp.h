// The gated feed-forward sublayer: down(gate(x) * up(x)).
#pragma once

#include <string>
#include <vector>

#include "layers/linear.h"

namespace sapwood {

struct MlpSettings {
  int width = 0;
  int inner_width = 0;
  Gate gate = Gate::kSilu;
  std::vector<std::string> gate_up_modules = {"gate_proj", "up_proj"};
};

class Mlp {
 public:
  Mlp(const Builder& builder, const MlpSettings& settings);

  PendingProduct operator()(Step& step, const Normed& input) const;

 private:
  Linear gate_up_proj_;
  Linear down_proj_;
};

}  // namespace sapwood
