// Names that no client can guess.
#pragma once

#include <string>
#include <string_view>

namespace sapwood {

// `prefix` and 32 random hexadecimal digits.
std::string random_id(std::string_view prefix);

}  // namespace sapwood
