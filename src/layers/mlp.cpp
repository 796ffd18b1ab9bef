#include "layers/mlp.h"

namespace sapwood {

Mlp::Mlp(const Builder& builder, const MlpSettings& settings)
    : gate_up_proj_(builder, {.modules = settings.gate_up_modules,
                              .inputs = settings.width,
                              .outputs = {settings.inner_width, settings.inner_width},
                              .sharding = Sharding::by_outputs(),
                              .gate = settings.gate}),
      down_proj_(builder, {.modules = {"down_proj"},
                           .inputs = settings.inner_width,
                           .outputs = {settings.width},
                           .sharding = Sharding::by_inputs()}) {}

PendingProduct Mlp::operator()(Step& step, const Normed& input) const {
  return down_proj_.deferred(gate_up_proj_(step, input));
}

}  // namespace sapwood
