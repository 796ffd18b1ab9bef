// Values as text: Python's str, repr and json.dumps, and HTML escaping.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "text/template/jinja/value.h"

namespace sapwood::jinja {

// Appends within the budget, so that no text grows past the limit on its way to becoming a value.
void append_text(std::string& out, std::string_view text);
std::string repeat_text(std::string_view text, int64_t count);

// `str`. A string is returned as it is, markup included.
Value to_text(const Value& value);

std::string repr(const Value& value);

// Writes the characters beyond ASCII as \xe9, \u5929 or \U0001f642.
std::string escape_non_ascii(std::string_view text);

// The shortest digits that read back as `number`: 1.0, 1e-05, 1e+16.
std::string float_repr(double number);

// Returns markup, and leaves alone what already is.
Value escape_html(const Value& value);

struct JsonStyle {
  bool ascii_only = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
};

std::string to_json(const Value& value, const JsonStyle& style);

}  // namespace sapwood::jinja
