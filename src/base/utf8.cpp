#include "base/utf8.h"

namespace sapwood {

using enum Utf8Character::Status;

Utf8Character decode_utf8(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) {
    return {lead, 1, kValid};
  }
  if (lead < 0xc2 || lead > 0xf4) {
    return {kReplacementCharacter, 1, kInvalid};
  }
  const int length = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
  // The second byte's range excludes overlong forms, surrogates and codes above U+10FFFF.
  int lowest = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
  int highest = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
  char32_t code = lead & (0x7f >> length);
  for (int index = 1; index < length; ++index) {
    if (index == text.size()) {
      return {kReplacementCharacter, index, kCutShort};
    }
    const auto byte = static_cast<unsigned char>(text[index]);
    if (byte < lowest || byte > highest) {
      return {kReplacementCharacter, index, kInvalid};
    }
    code = code << 6 | (byte & 0x3f);
    lowest = 0x80;
    highest = 0xbf;
  }
  return {code, length, kValid};
}

void append_utf8(std::string& text, char32_t code) {
  if (code < 0x80) {
    text += static_cast<char>(code);
    return;
  }
  const int trailing = code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  text += static_cast<char>(0xff80 >> trailing | code >> 6 * trailing);
  for (int index = trailing - 1; index >= 0; --index) {
    text += static_cast<char>(0x80 | (code >> 6 * index & 0x3f));
  }
}

bool is_valid_utf8(std::string_view text) {
  while (!text.empty()) {
    const Utf8Character character = decode_utf8(text);
    if (character.status != kValid) {
      return false;
    }
    text.remove_prefix(character.bytes);
  }
  return true;
}

std::string repair_utf8(std::string_view text) {
  std::string repaired;
  repaired.reserve(text.size());
  while (!text.empty()) {
    const Utf8Character character = decode_utf8(text);
    append_utf8(repaired, character.code);
    text.remove_prefix(character.bytes);
  }
  return repaired;
}

}  // namespace sapwood
