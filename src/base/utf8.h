// UTF-8, one character at a time.
#pragma once

#include <string>
#include <string_view>

namespace sapwood {

inline constexpr char32_t kReplacementCharacter = 0xfffd;

struct Utf8Character {
  enum class Status {
    kValid,
    kInvalid,
    kCutShort,  // the text ends inside what may still become a character
  };

  char32_t code;  // U+FFFD unless valid
  int bytes;      // of a bad sequence: its longest well-formed start, and at least 1
  Status status;
};

// The first character of `text`, which must not be empty.
Utf8Character decode_utf8(std::string_view text);

void append_utf8(std::string& text, char32_t code);

bool is_valid_utf8(std::string_view text);

// Replaces each bad sequence by U+FFFD, as Python and Rust do.
std::string repair_utf8(std::string_view text);

}  // namespace sapwood
