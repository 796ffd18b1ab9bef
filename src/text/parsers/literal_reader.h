// Reads one JSON value or Python literal.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "text/parsers/argument_reader.h"

namespace sapwood {

// Valid JSON passes unchanged. Single quotes, True, False, None, tuples, bare keys, trailing
// commas, raw line breaks in strings and unknown escapes become JSON. Half a surrogate pair, which
// strict parsers refuse, becomes U+FFFD.
class LiteralReader final : public ArgumentReader {
 public:
  // Reads `key=literal, …)` as an object.
  static LiteralReader of_keywords();

  Status read(std::string_view& input, Ending ending, std::string& json) override;

 private:
  enum class Expecting { kValue, kKey, kColon, kComma, kNothing };

  // Each of these returns false at a byte that cannot come next.
  bool take(char byte, std::string& json);
  bool take_punctuation(char byte, std::string& json);
  bool open_item(char byte, std::string& json);
  bool end_word(std::string& json);

  void take_in_string(char byte, std::string& json);
  void take_in_escape(char byte, std::string& json);
  void end_escape(std::string& json);
  void replace_lone_half(std::string& json);
  void end_item();
  void close_all(std::string& json);
  bool is_in_object() const;

  Expecting expecting_ = Expecting::kValue;
  std::string open_;    // a byte for each level: '{', '[', '(', or '=' for keywords
  std::string gap_;     // a comma and whitespace, held until it is known what follows
  std::string word_;    // a number, a constant or a bare key
  std::string escape_;  // from its backslash on
  std::string half_;    // the escape of a high surrogate, held until the low one follows
  char quote_ = 0;      // inside a string
  bool owes_brace_ = false;
};

// The JSON of a text that is exactly one literal.
std::optional<std::string> literal_as_json(std::string_view text);

// The start of a JSON value, with all that it leaves open closed.
std::string close_json(std::string_view start);

}  // namespace sapwood
