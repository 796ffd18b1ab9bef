// References within a JSON document, as schemas make them.
#pragma once

#include <string_view>

#include "base/json.h"

namespace sapwood {

// What a reference like "#/$defs/color" names in `root`, or null. Empty steps are skipped, as
// XGrammar skips them.
inline const Json& follow_reference(const Json& root, std::string_view reference) {
  const Json* target = &root;
  for (size_t slash = reference.find('/'); slash != std::string_view::npos;) {
    reference.remove_prefix(slash + 1);
    slash = reference.find('/');
    const std::string_view key = reference.substr(0, slash);
    target = key.empty() ? target : &(*target)[key];
  }
  return *target;
}

}  // namespace sapwood
