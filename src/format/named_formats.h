// The formats that published checkpoints commonly come to, for readers, benchmarks and tests.
#pragma once

#include <span>
#include <string_view>

#include "format/weight_format.h"

namespace sapwood {

struct NamedFormat {
  std::string_view name;
  WeightFormat format;
};

std::span<const NamedFormat> named_formats();

// The name must be one of theirs.
const WeightFormat& named_format(std::string_view name);

}  // namespace sapwood
