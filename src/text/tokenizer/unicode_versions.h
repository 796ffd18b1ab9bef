// Bridges the Unicode versions of our libraries and Hugging Face's. Its regular expressions know
// Unicode 16 where PCRE2 10.42 knows 14, and its normal forms know 9 where utf8proc knows 15.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace sapwood::tokenization {

// If `text` has characters that PCRE2 does not know, a copy in which each gives way to a known
// one of the same general category and length, so that matches fall at the same offsets.
std::optional<std::string> with_stand_ins(std::string_view text);

// Whether normalizers must leave this character as it is, and let nothing combine across it.
bool escapes_normalization(char32_t code);

}  // namespace sapwood::tokenization
