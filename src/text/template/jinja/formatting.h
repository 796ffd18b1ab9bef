// Python's two ways to fill a pattern. A pattern that is markup escapes the text put into it.
#pragma once

#include "text/template/jinja/object.h"

namespace sapwood::jinja {

// `'%s: %5.2f' % values`
Value format_percent(const Value& pattern, const Value& values);

// `'{}: {price:5.2f}'.format(...)`
Value format_braces(const Value& pattern, const Arguments& arguments);

}  // namespace sapwood::jinja
