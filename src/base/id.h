// Integers that name things. Ids of different kinds do not convert to each other.
#pragma once

#include <compare>
#include <cstdint>

namespace sapwood {

template <class Tag, class Value = int32_t>
struct Id {
  constexpr Id() = default;
  constexpr explicit Id(Value number) : value(number) {}

  constexpr bool valid() const { return value >= 0; }
  constexpr auto operator<=>(const Id&) const = default;

  Value value = -1;
};

// Tokens travel in bulk between text, JSON and kernels, so they stay plain integers.
using TokenId = int32_t;

}  // namespace sapwood
