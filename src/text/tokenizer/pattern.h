// What a step of tokenizer.json searches for: a literal string or a regular expression.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "text/tokenizer/words.h"

namespace sapwood::tokenization {

// The members of \w as Rust defines it, for a set in a regular expression.
inline constexpr std::string_view kWordCharacters = R"(\w\x{200c}\x{200d})";

// Immutable, cheap to copy, and safe to use from many threads. All text is valid UTF-8.
class Pattern {
 public:
  static Pattern literal(std::string text);
  static Pattern regex(std::string_view source);  // in Oniguruma's dialect
  static Pattern of_step(const Json& step);       // its "pattern" field

  // Sets `matches` to the leftmost matches that do not overlap. They may be empty.
  void find_all(std::string_view text, std::vector<Span>& matches) const;

  // Replaces every match, and returns the first one's place in the old text, or an empty span.
  Span replace_all(std::string& text, std::string_view replacement) const;

 private:
  class Regex;

  std::string literal_;
  std::shared_ptr<const Regex> regex_;
};

}  // namespace sapwood::tokenization
