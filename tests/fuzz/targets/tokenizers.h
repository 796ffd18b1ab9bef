// What every tokenizer must do, wherever its file came from.
#pragma once

#include <string_view>

#include "base/json.h"

namespace sapwood::fuzz {

// Loads the file, and uses it on `text`. Throws a StartupError if the file is refused.
void try_tokenizer(std::string_view file, const Json& config, std::string_view text,
                   std::string_view name = "tokenizer.json");

}  // namespace sapwood::fuzz
