// SGLang's flags that have no setting here. A launch script that carries them either works as its
// author meant, or is told which flag stands in the way.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace sapwood::cli {

enum class Arity : uint8_t { kNone, kOne, kMany };

// Flags that cannot change a result: accepted with a notice. Each name is a flag of its own.
struct IgnoredFlags {
  std::string_view names;
  Arity arity;
  std::string_view reason;
};

// Flags that ask for a feature that Sapwood lacks. A name that ends in '*' stands for all that
// begin so, except those that another row names in full.
struct RefusedFlags {
  std::string_view names;
  std::string_view feature;
  std::string_view harmless_values = {};  // those that leave the feature off
};

std::span<const IgnoredFlags> ignored_flags();
std::span<const RefusedFlags> refused_flags();

}  // namespace sapwood::cli
