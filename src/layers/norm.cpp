#include "layers/norm.h"

#include <vector>

namespace sapwood {

Norm load_norm(const Builder& builder, const NormSettings& settings) {
  std::vector<float> scale =
      builder.weight("weight", {settings.width}, Sharding::replicated()).to_floats();
  for (float& value : scale) {
    value += settings.scale_offset;
  }
  return {builder.load(scale), settings.epsilon};
}

OutputNorm::OutputNorm(const Builder& builder, const NormSettings& settings)
    : norm_(load_norm(builder, settings)), op_(builder.bind_norm(settings.width)) {}

void OutputNorm::accumulate(Step& step, Tensor rows, Tensor sum) const {
  step.run(*op_, norm_, rows, sum, /*accumulate=*/true);
}

}  // namespace sapwood
