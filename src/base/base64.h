// Base64 in its standard alphabet.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace sapwood {

std::string encode_base64(std::string_view bytes);  // with padding

// Padding may be left out. Nothing if there is any other character outside the alphabet.
std::optional<std::string> decode_base64(std::string_view text);

}  // namespace sapwood
