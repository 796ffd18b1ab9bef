#include "layers/hyper_connection.h"

#include <algorithm>
#include <vector>

#include "base/strings.h"

namespace sapwood {

HyperConnection::HyperConnection(const Builder& builder, const std::string& name,
                                 const HyperConnectionSettings& settings)
    : settings_(settings), mix_(builder.bind_stream_mix(settings.width)) {
  StreamWeightsSpec spec = settings.spec;
  const int inputs = spec.streams * settings.width;
  const auto weight = [&](const char* suffix, const Shape& shape) {
    return builder.weight(name + suffix, shape, Sharding::replicated());
  };
  norm_ = {builder.load(std::vector<float>(inputs, 1)), settings.norm_epsilon};
  logits_ = builder.bind_linear(
      {
          .matrix = builder.load(MatrixSpec{{weight("_fn", {spec.logits(), inputs})}}),
          .max_rows = builder.limits().step_tokens,
      },
      format("{} {} -> {}", name, inputs, spec.logits()));

  // One scale is stored for reading, one for writing and one for carrying.
  const std::vector<float> stored = weight("_scale", {3}).to_floats();
  std::vector<float> scales(spec.logits());
  for (int index = 0; index < spec.logits(); ++index) {
    scales[index] = stored[std::min(index / spec.streams, 2)];
  }
  spec.scales = builder.load(scales);
  spec.bases = builder.load(weight("_base", {spec.logits()}).to_floats());
  weights_ = builder.bind_stream_weights(spec);
}

StreamMixArguments HyperConnection::read(Step& step, Tensor streams, Tensor input) const {
  const int count = settings_.spec.streams;
  const Tensor logits = step.floats(settings_.spec.logits());
  const Tensor reading = step.floats(count);
  const Tensor writing = step.floats(count * (count + 1));
  step.run(*logits_, LinearArguments{.input = streams, .norm = norm_, .output = logits});
  step.run(*weights_, logits, reading, writing);
  step.run(*mix_, StreamMixArguments{.weights = reading, .streams = streams, .output = input});
  return {.weights = writing,
          .streams = streams,
          .extra = step.floats(settings_.width),
          .output = streams};
}

}  // namespace sapwood
