// Random weights in every named format, for the tests of ops. `to_floats` gives their exact values.
#pragma once

#include <algorithm>
#include <numeric>
#include <random>
#include <string>
#include <string_view>

#include "format/named_formats.h"
#include "format/random_weight.h"

namespace sapwood {

inline WeightSource random_quantized(std::string_view format, int64_t rows, int64_t columns,
                                     uint64_t seed) {
  return random_weight(std::string(format), {rows, columns}, named_format(format), seed);
}

// The same codes with shuffled inputs. Weights of one matrix need the same seed.
inline WeightSource with_input_order(const WeightSource& source, uint64_t seed) {
  QuantizedWeight weight = *source.quantized;
  weight.input_order.resize(source.columns());
  std::iota(weight.input_order.begin(), weight.input_order.end(), 0);
  std::shuffle(weight.input_order.begin(), weight.input_order.end(), std::mt19937_64(seed));
  return WeightSource::from_quantized(source.name, source.shape, std::move(weight));
}

}  // namespace sapwood
