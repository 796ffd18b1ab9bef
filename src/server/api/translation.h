// Parts of a chat completion's body, made from their counterparts in other APIs. Failures go to the
// fields that are read.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include "base/json.h"
#include "server/fields.h"

namespace sapwood {

// The field `name`: a string, or a list of parts with a `text` and one of these types.
std::string read_text_parts(Fields& fields, std::string_view name,
                            std::initializer_list<std::string_view> types);

// `tool` has a name, a description, `strict`, and its schema under `schema_name`.
Json read_flat_tool(Fields& tool, std::string_view schema_name);

Json named_tool_choice(std::string_view name);

// `format` has the type "json_schema" and a `schema`.
Json read_schema_format(Fields& format);

}  // namespace sapwood
