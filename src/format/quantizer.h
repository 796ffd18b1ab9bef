// Quantizes a weight as it is read, by rounding each value to the nearest code.
#pragma once

#include "format/weight.h"

namespace sapwood {

// The format has E4M3, I8 or E2M1 codes and nothing else but scales, whose blocks are one row high.
WeightSource quantize(const WeightSource& source, const WeightFormat& format);

}  // namespace sapwood
