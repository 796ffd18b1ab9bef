#include "layers/linear.h"

#include <string_view>

#include "base/strings.h"

namespace sapwood {
namespace {

// The tensor called `name` of each projection. Its shape is the projection's outputs, then `rest`.
std::vector<WeightSource> find_parts(const Builder& builder, const LinearSettings& settings,
                                     std::string_view name, const Shape& rest, Sharding sharding) {
  if (settings.modules.size() < settings.outputs.size()) {
    return builder.at(settings.modules[0]).stacked_weights(name, settings.outputs, rest, sharding);
  }
  std::vector<WeightSource> parts;
  for (size_t part = 0; part < settings.outputs.size(); ++part) {
    Shape shape = rest;
    shape.insert(shape.begin(), settings.outputs[part]);
    parts.push_back(builder.at(settings.modules[part]).weight(name, shape, sharding));
  }
  return parts;
}

const float* load_bias(const Builder& builder, const LinearSettings& settings) {
  const Sharding sharding = settings.sharding.axis == Sharding::Axis::kOutputs
                                ? settings.sharding
                                : Sharding::replicated();
  std::vector<float> bias;
  for (const WeightSource& part : find_parts(builder, settings, "bias", {}, sharding)) {
    const std::vector<float> values = part.to_floats();
    bias.insert(bias.end(), values.begin(), values.end());
  }
  return builder.load(bias);
}

}  // namespace

void PendingProduct::finish(Step& step, Tensor output, bool accumulate) const {
  step.run(op_, LinearArguments{.input = input_, .output = output, .accumulate = accumulate});
}

Linear::Linear(const Builder& builder, const LinearSettings& settings) {
  const MatrixSpec matrix{
      .parts = find_parts(builder, settings, "weight", {settings.inputs}, settings.sharding),
      .gate = settings.gate,
  };
  outputs_ = matrix.outputs();
  op_ = builder.bind_linear(
      {
          .matrix = builder.load(matrix),
          .bias = settings.bias ? load_bias(builder, settings) : nullptr,
          .max_rows = builder.limits().step_tokens,
      },
      format("{} {} -> {}", join(settings.modules, "+"), settings.inputs, outputs_));
}

Tensor Linear::operator()(Step& step, const Normed& input) const {
  const Tensor output = step.activations(outputs_);
  step.run(*op_, LinearArguments{.input = input.rows, .norm = input.norm, .output = output});
  return output;
}

}  // namespace sapwood
