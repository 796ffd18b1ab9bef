// Finds the keywords of a JSON schema that XGrammar's grammar would not enforce, and of which it
// gives no warning.
#pragma once

#include "base/error.h"
#include "base/json.h"

namespace sapwood {

// Names the first keyword that some output of the grammar could violate. A keyword that is dropped
// but holds anyway, such as the `type` beside an `enum`, passes, as does an unused definition.
// Malformed schemas are left to XGrammar.
Status audit_schema(const Json& schema);

}  // namespace sapwood
