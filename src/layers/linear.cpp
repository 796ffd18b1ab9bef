#include "layers/linear.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/strings.h"
#include "ops/handover.h"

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

std::vector<float> read_bias(const Builder& builder, const LinearSettings& settings) {
  if (settings.sharding.gives_partial_sums() && builder.peer().index > 0) {
    return {};  // the sum must have it once
  }
  const Sharding sharding = settings.sharding.axis == Sharding::Axis::kOutputs
                                ? settings.sharding
                                : Sharding::replicated();
  return concatenate(find_parts(builder, settings, "bias", {}, sharding));
}

bool must_gather_inputs(const Builder& builder, const LinearSettings& settings) {
  if (settings.sharding.axis != Sharding::Axis::kInputs || builder.peer().peers == 1) {
    return false;
  }
  const std::vector<WeightSource> whole =
      find_parts(builder, settings, "weight", {settings.inputs}, Sharding::replicated());
  return whole.size() == 1 &&
         GatheredInputs::are_needed(whole[0], settings.sharding.unit, builder.peer());
}

// As `shard` cuts the weight.
Projection divide(Projection whole, Sharding sharding, Peer peer) {
  if (sharding.axis == Sharding::Axis::kOutputs) {
    whole.own_outputs = peer.portion(whole.outputs, sharding.unit);
  } else if (sharding.axis == Sharding::Axis::kInputs) {
    whole.own_inputs = peer.portion(whole.inputs, sharding.unit);
  }
  return whole;
}

std::vector<Projection> projections_of(const LinearSettings& settings, Peer peer) {
  const bool is_stacked = settings.modules.size() < settings.outputs.size();
  const int all_outputs = std::accumulate(settings.outputs.begin(), settings.outputs.end(), 0);
  std::vector<Projection> parts;
  int first_row = 0;
  for (const int outputs : settings.outputs) {
    parts.push_back(divide({.module = settings.modules[is_stacked ? 0 : parts.size()],
                            .inputs = settings.inputs,
                            .module_outputs = is_stacked ? all_outputs : outputs,
                            .outputs = outputs,
                            .first_row = is_stacked ? first_row : 0},
                           settings.sharding, peer));
    first_row += outputs;
  }
  return parts;
}

std::vector<Projection> projections_of(const StackedModules& stored, int inputs, Peer peer) {
  std::vector<Projection> parts;
  for (const auto& [module, sizes, rounds, sharding] : stored.modules) {
    const int all_outputs = std::accumulate(sizes.begin(), sizes.end(), 0);
    int first_row = 0;
    for (const int outputs : sizes) {
      parts.push_back(divide({module, inputs, all_outputs, outputs, first_row, rounds},
                             rounds > 1 ? Sharding::by_outputs(outputs / rounds) : sharding, peer));
      first_row += outputs / rounds;
    }
  }
  std::vector<Projection> arranged = parts;
  std::ranges::transform(stored.order, arranged.begin(), [&](int index) { return parts[index]; });
  return arranged;
}

}  // namespace

std::vector<WeightSource> StackedModules::find(const Builder& builder, std::string_view name,
                                               const Shape& rest) const {
  std::vector<std::vector<WeightSource>> parts;
  for (const auto& [module, sizes, rounds, part_sharding] : modules) {
    const Sharding sharding = rounds > 1 ? Sharding::replicated() : part_sharding;
    std::vector<int> shares(rounds * sizes.size());
    for (size_t index = 0; index < shares.size(); ++index) {
      shares[index] = sizes[index % sizes.size()] / rounds;
    }
    const Builder place = builder.at(module);
    Shape shape = rest;
    shape.insert(shape.begin(), shares[0]);
    // A tensor that is not cut can still be drawn in place if it is noise.
    const std::vector<WeightSource> slices =
        shares.size() == 1 ? std::vector{place.weight(name, shape, sharding)}
                           : place.stacked_weights(name, shares, rest, sharding);
    const size_t first = parts.size();
    parts.resize(first + sizes.size());
    const Portion own = builder.peer().portion(rounds);
    for (size_t index = own.first * sizes.size(); index < own.end() * sizes.size(); ++index) {
      parts[first + index % sizes.size()].push_back(slices[index]);
    }
  }
  std::vector<WeightSource> arranged;
  for (size_t index = 0; index < parts.size(); ++index) {
    const std::vector<WeightSource>& part = parts[order.empty() ? index : order[index]];
    arranged.insert(arranged.end(), part.begin(), part.end());
  }
  return arranged;
}

std::vector<float> concatenate(const std::vector<WeightSource>& parts) {
  std::vector<float> all;
  for (const WeightSource& part : parts) {
    const std::vector<float> values = part.to_floats();
    all.insert(all.end(), values.begin(), values.end());
  }
  return all;
}

void PendingProduct::finish(Step& step, Tensor output, bool accumulate) const {
  linear_.run(step, {.input = input_, .norm = norm_, .output = output, .accumulate = accumulate});
}

Linear::Linear(const Builder& builder, const LinearSettings& settings) {
  LinearSettings held = settings;
  if (must_gather_inputs(builder, settings)) {
    gathered_.emplace(builder, settings.inputs, settings.sharding.unit, settings.outputs[0]);
    held.sharding = Sharding::by_outputs(GatheredInputs::kOutputUnit);
  }
  const MatrixSpec matrix{
      .parts = find_parts(builder, held, "weight", {settings.inputs}, held.sharding),
      .gate = settings.gate,
  };
  adapted_ = {builder, projections_of(settings, builder.peer()), settings.gate};
  bind(builder, matrix, settings.bias ? read_bias(builder, held) : std::vector<float>(),
       settings.modules);
  if (gathered_) {
    inputs_ = gathered_->own_inputs();
    outputs_ = settings.outputs[0];
  }
}

Linear::Linear(const Builder& builder, const StackedModules& stored, int inputs, bool bias) {
  constexpr int kAlignmentColumns = 8;
  MatrixSpec matrix{stored.find(builder, "weight", {inputs})};
  if (const int64_t zeros = round_up(matrix.rows(), kAlignmentColumns) - matrix.rows(); zeros > 0) {
    matrix.parts.push_back(
        WeightSource::from_values("padding", {zeros, inputs}, std::vector<float>(zeros * inputs)));
  }
  std::vector<float> biases;
  if (bias) {
    biases = concatenate(stored.find(builder, "bias", {}));
    biases.resize(matrix.rows());
  }
  std::vector<std::string> names(stored.modules.size());
  std::ranges::transform(stored.modules, names.begin(), &StackedModules::Module::name);
  adapted_ = {builder, projections_of(stored, inputs, builder.peer())};
  bind(builder, std::move(matrix), biases, names);
}

void Linear::bind(const Builder& builder, MatrixSpec matrix, const std::vector<float>& bias,
                  const std::vector<std::string>& modules) {
  inputs_ = matrix.inputs();
  outputs_ = matrix.outputs();
  if (adapted_.is_adapted()) {
    matrix.gate = Gate::kNone;
  }
  op_ = builder.bind_linear(
      {
          .matrix = builder.load(matrix),
          .bias = bias.empty() ? nullptr : builder.load(bias),
          .max_rows = builder.limits().step_tokens,
      },
      format("{} {} -> {}", join(modules, "+"), matrix.inputs(), outputs_));
}

void Linear::feed_only(Linear& next) {
  if (!adapted_.is_adapted()) {
    next.take_only_from(*op_);
  }
}

void Linear::take_only_from(Op& producer) {
  if (!adapted_.is_adapted() && !gathered_) {
    offer_handover(producer, *op_);
  }
}

Tensor Linear::operator()(Step& step, const Normed& input) const {
  const Tensor output = step.activations(outputs_);
  write(step, input, output);
  return output;
}

void Linear::write(Step& step, const Normed& input, Tensor output) const {
  run(step, {.input = input.rows, .norm = input.norm, .output = output});
}

void Linear::run(Step& step, const LinearArguments& arguments) const {
  gathered_ ? gathered_->run(step, adapted_, *op_, arguments) : adapted_.run(step, *op_, arguments);
}

}  // namespace sapwood
