// Parses a whole template: its text and its tags.
#pragma once

#include <string_view>

#include "text/template/jinja/syntax.h"

namespace sapwood::jinja {

// Throws a TemplateError that names the line.
Block parse(std::string_view source);

}  // namespace sapwood::jinja
