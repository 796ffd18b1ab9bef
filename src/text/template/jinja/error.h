// How parsing or rendering a template ends early. These exceptions never leave text/template.
#pragma once

#include <stdexcept>
#include <string>

#include "base/strings.h"

namespace sapwood::jinja {

struct TemplateError : std::runtime_error {
  enum class Cause {
    kFault,   // bad syntax, or an operation on values that do not allow it
    kRaised,  // the template called raise_exception
    kLimit,
  };

  TemplateError(Cause cause, const std::string& message, int line = 0)
      : std::runtime_error(message), cause(cause), line(line) {}

  Cause cause;
  int line;  // 0 until the interpreter fills it in
};

[[noreturn]] void throw_fault(int line, fmt::string_view pattern, fmt::format_args arguments);

template <class... Arguments>
[[noreturn]] void fail_at(int line, fmt::format_string<Arguments...> pattern,
                          Arguments&&... arguments) {
  throw_fault(line, pattern, fmt::make_format_args(arguments...));
}

template <class... Arguments>
[[noreturn]] void fail(fmt::format_string<Arguments...> pattern, Arguments&&... arguments) {
  throw_fault(0, pattern, fmt::make_format_args(arguments...));
}

}  // namespace sapwood::jinja
