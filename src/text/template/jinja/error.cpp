#include "text/template/jinja/error.h"

namespace sapwood::jinja {

void throw_fault(int line, fmt::string_view pattern, fmt::format_args arguments) {
  throw TemplateError(TemplateError::Cause::kFault, format_arguments(pattern, arguments), line);
}

}  // namespace sapwood::jinja
