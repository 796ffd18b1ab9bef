// Characters, white space, case and normal forms. Every `text` here is valid UTF-8.
#pragma once

#include <bit>
#include <cstdint>
#include <string>
#include <string_view>

namespace sapwood::tokenization {

struct Character {
  char32_t code;
  int bytes;
};

// Unlike decode_utf8, this checks nothing and is inlined. `text` must not be empty.
inline Character first_character(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) {
    return {lead, 1};
  }
  const int bytes = std::countl_one(lead);
  char32_t code = lead & (0x7f >> bytes);
  for (int index = 1; index < bytes; ++index) {
    code = code << 6 | (text[index] & 0x3f);
  }
  return {code, bytes};
}

inline Character last_character(std::string_view text) {
  size_t start = text.size() - 1;
  while ((text[start] & 0xc0) == 0x80) {
    --start;
  }
  return first_character(text.substr(start));
}

// The length of the longest start of `bytes` that is valid UTF-8; quick where it is ASCII.
size_t valid_bytes(std::string_view bytes);

size_t leading_space_bytes(std::string_view text);
size_t trailing_space_bytes(std::string_view text);

// Accents and other combining marks.
bool is_mark(char32_t code);

// Character by character, so a final sigma is not special.
std::string lowercase(std::string_view text);

struct NormalForm {
  bool compatibility;  // the K of NFKC
  bool composed;
};

std::string normalize(std::string_view text, NormalForm form);

}  // namespace sapwood::tokenization
