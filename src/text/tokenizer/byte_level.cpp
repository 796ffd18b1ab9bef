#include "text/tokenizer/byte_level.h"

#include <array>
#include <cstdint>
#include <cstring>

#include "text/tokenizer/unicode.h"

namespace sapwood::tokenization {
namespace {

struct Alphabet {
  struct Letter {
    std::array<char, 2> utf8;
    uint8_t bytes;
  };

  std::array<Letter, 256> letters;
  std::array<int16_t, 0x144> bytes;  // by code, -1 outside the alphabet
};

// Printable Latin-1 stands for itself, and the other 68 bytes take the codes from U+0100 on.
constexpr Alphabet kAlphabet = [] {
  Alphabet alphabet{};
  alphabet.bytes.fill(-1);
  int next_code = 0x100;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > ' ' && byte <= '~') || (byte > 0xa0 && byte != 0xad);
    const int code = printable ? byte : next_code++;
    alphabet.bytes[code] = static_cast<int16_t>(byte);
    if (code < 0x80) {
      alphabet.letters[byte] = {{char(code), 0}, 1};
    } else {
      alphabet.letters[byte] = {{char(0xc0 | code >> 6), char(0x80 | (code & 0x3f))}, 2};
    }
  }
  return alphabet;
}();

}  // namespace

void spell_bytes(Words& words) {
  std::string spelled(2 * words.text.size(), '\0');
  char* const start = spelled.data();
  char* out = start;
  for (Span& span : words.spans) {
    const std::string_view word = span.of(words.text);
    span.begin = out - start;
    for (const char byte : word) {
      const Alphabet::Letter& letter = kAlphabet.letters[static_cast<uint8_t>(byte)];
      std::memcpy(out, letter.utf8.data(), letter.utf8.size());
      out += letter.bytes;
    }
    span.end = out - start;
  }
  spelled.resize(out - start);
  words.text = std::move(spelled);
}

void read_spelled_bytes(std::string& spelling) {
  std::string bytes;
  for (std::string_view rest = spelling; !rest.empty();) {
    const Character character = first_character(rest);
    if (character.code >= kAlphabet.bytes.size() || kAlphabet.bytes[character.code] < 0) {
      return;
    }
    bytes += static_cast<char>(kAlphabet.bytes[character.code]);
    rest.remove_prefix(character.bytes);
  }
  spelling = std::move(bytes);
}

}  // namespace sapwood::tokenization
