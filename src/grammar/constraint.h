// The language that an output must belong to.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace sapwood {

struct Constraint {
  static constexpr size_t kMaxBytes = 1 << 20;

  enum class Kind : uint8_t { kNone, kJsonSchema, kRegex, kEbnf, kStructuralTag };
  Kind kind = Kind::kNone;
  // A structural tag is XGrammar's: {"type": "structural_tag", "format": {...}}.
  std::string text;
};

}  // namespace sapwood
