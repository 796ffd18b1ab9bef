// Lays out one value by Python's format specification: width, alignment, sign, base and precision.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "text/template/jinja/value.h"

namespace sapwood::jinja {

struct FormatSpec {
  // [[fill]align][sign][#][0][width][grouping][.precision][type]
  static FormatSpec parse(std::string_view text);

  std::string fill = " ";
  char align = '\0';  // one of < > ^ =, or the default for the value's type
  char sign = '-';
  bool alternate = false;
  int64_t width = 0;
  char grouping = '\0';
  std::optional<int64_t> precision;  // of an integer: its least number of digits
  char type = '\0';
};

// `value` is a string or a number.
std::string apply_format(const FormatSpec& spec, const Value& value);

// Each removes what it returns from the start of `text`: a character of `set` (else '\0'), or a
// run of digits.
char take_one_of(std::string_view& text, std::string_view set);
std::optional<int64_t> take_count(std::string_view& text);

}  // namespace sapwood::jinja
