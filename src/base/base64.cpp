#include "base/base64.h"

#include <algorithm>
#include <array>
#include <cstdint>

namespace sapwood {
namespace {

constexpr std::string_view kDigits =
    "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

constexpr uint8_t kNoDigit = 0xff;

constexpr auto kValues = [] {
  std::array<uint8_t, 256> values{};
  values.fill(kNoDigit);
  for (size_t value = 0; value < kDigits.size(); ++value) {
    values[kDigits[value]] = static_cast<uint8_t>(value);
  }
  return values;
}();

}  // namespace

std::string encode_base64(std::string_view bytes) {
  std::string text((bytes.size() + 2) / 3 * 4, '=');
  for (size_t group = 0; 3 * group < bytes.size(); ++group) {
    const size_t count = std::min<size_t>(3, bytes.size() - 3 * group);
    uint32_t bits = 0;
    for (size_t index = 0; index < count; ++index) {
      bits |= static_cast<uint8_t>(bytes[3 * group + index]) << (16 - 8 * index);
    }
    for (size_t index = 0; index <= count; ++index) {
      text[4 * group + index] = kDigits[bits >> (18 - 6 * index) & 63];
    }
  }
  return text;
}

std::optional<std::string> decode_base64(std::string_view text) {
  std::string bytes;
  bytes.reserve(text.size() / 4 * 3 + 2);
  uint32_t bits = 0;
  int held_bits = 0;
  for (const unsigned char letter : text.substr(0, text.find_last_not_of('=') + 1)) {
    if (kValues[letter] == kNoDigit) {
      return std::nullopt;
    }
    bits = bits << 6 | kValues[letter];
    held_bits += 6;
    if (held_bits >= 8) {
      held_bits -= 8;
      bytes += static_cast<char>(bits >> held_bits);
    }
  }
  return bytes;
}

}  // namespace sapwood
