// Translates the regular expressions of tokenizer.json, which are Oniguruma's, for PCRE2.
#pragma once

#include <string>
#include <string_view>

namespace sapwood::tokenization {

// The result is meant for the options UTF, UCP and MULTILINE. Throws a StartupError for a
// construct that would mean something else to PCRE2 and has no translation.
std::string translate_regex(std::string_view source);

}  // namespace sapwood::tokenization
