// Noise in any quantized format, for benchmarks and tests.
#pragma once

#include <cstdint>
#include <string>

#include "format/weight.h"

namespace sapwood {

// Values have a mean near 0 and a variance near 1 / columns, so that a product is about as large as
// its input. Every element of every field varies. Drawing costs about as much as copying.
WeightSource random_weight(std::string name, Shape shape, const WeightFormat& format,
                           uint64_t seed);

}  // namespace sapwood
