// Rewrites of a conversation's variables, for templates that fail on one which the API allows.
#pragma once

#include "base/json.h"

namespace sapwood {

// Each tells whether it changed anything.
bool fill_optional_fields(Json& variables);
bool write_arguments_as_text(Json& variables);

}  // namespace sapwood
