// Runs a parsed template.
#pragma once

#include <string>

#include "base/json.h"
#include "text/template/jinja/budget.h"
#include "text/template/jinja/syntax.h"

namespace sapwood::jinja {

// `variables` is an object. Throws a TemplateError that names the line.
std::string render(const Block& program, const Json& variables, const Limits& limits = {});

}  // namespace sapwood::jinja
