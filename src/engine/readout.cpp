#include "engine/readout.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "checkpoint/checkpoint.h"
#include "models/embedder.h"

namespace sapwood {
namespace {

constexpr double kLeastLength = 1e-12;  // as in PyTorch, so that a vector of zeros stays one

float squashed(Squash squash, float value) {
  if (squash == Squash::kNone) {
    return value;
  }
  return squash == Squash::kTanh ? std::tanh(value) : 1 / (1 + std::exp(-value));
}

std::vector<float> transposed(const WeightSource& matrix) {
  const std::vector<float> values = matrix.to_floats();
  const size_t rows = matrix.rows();
  const size_t columns = matrix.columns();
  std::vector<float> result(values.size());
  for (size_t index = 0; index < values.size(); ++index) {
    result[index % columns * rows + index / columns] = values[index];
  }
  return result;
}

}  // namespace

Readout::Readout(const Embedder& embedder, const Checkpoint& checkpoint, bool is_dummy)
    : outputs_(embedder.width * static_cast<int>(embedder.poolings.size())),
      normalizes_(embedder.normalizes),
      lowercases_(embedder.lowercases),
      labels_(embedder.labels),
      relevance_(embedder.relevance) {
  for (const auto& [module, outputs, bias, squash, folder] : embedder.head) {
    const std::unique_ptr<Checkpoint> own =
        folder.empty() || is_dummy ? nullptr : open_safetensors(folder);
    const Checkpoint& source = own ? *own : checkpoint;
    layers_.push_back({transposed(source.weight(module + ".weight", {outputs, outputs_})),
                       bias ? source.weight(module + ".bias", {outputs}).to_floats()
                            : std::vector<float>(outputs),
                       squash});
    outputs_ = outputs;
  }
}

std::vector<float> Readout::operator()(std::span<const float> pooled, int dimensions) const {
  std::vector<float> values(pooled.begin(), pooled.end());
  for (const Layer& layer : layers_) {
    std::vector<float> sums = layer.bias;
    SAPWOOD_CHECK(layer.weights.size() == values.size() * sums.size());
    const float* weights = layer.weights.data();
    for (const float value : values) {
      for (float& sum : sums) {
        sum += value * *weights++;
      }
    }
    values.resize(sums.size());
    std::ranges::transform(sums, values.begin(),
                           [&](float sum) { return squashed(layer.squash, sum); });
  }
  values.resize(dimensions);
  if (normalizes_) {
    const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
    const auto factor = static_cast<float>(1 / std::max(std::sqrt(squares), kLeastLength));
    for (float& value : values) {
      value *= factor;
    }
  }
  return values;
}

float Readout::relevance(std::span<const float> pooled) const {
  return squashed(relevance_, (*this)(pooled, 1).front());
}

}  // namespace sapwood
