// A function that a request offers, and what its schema says about each parameter.
#pragma once

#include <string>
#include <string_view>

#include "base/json.h"

namespace sapwood {

struct Tool {
  std::string name;
  Json parameters;  // a JSON schema, or null
  bool is_strict = false;
};

// What a parameter's value may be.
struct ValueKinds {
  bool string = false;
  bool number = false;
  bool constant = false;  // true, false or null
  bool list = false;
  bool object = false;
  // The string is held to a choice or a pattern, so whitespace around it is only layout.
  bool is_shaped = false;

  static ValueKinds any() { return {true, true, true, true, true}; }
};

// Any kind, if the schema does not say.
ValueKinds kinds_of_parameter(const Json& parameters, std::string_view name);

}  // namespace sapwood
