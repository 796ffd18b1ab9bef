#include "text/tokenizer/fields.h"

#include <limits>

namespace sapwood::tokenization {
namespace {

const Json& checked(const Json& object, std::string_view key, bool is_right,
                    std::string_view wanted) {
  if (!is_right) {
    const Json& type = object["type"];
    throw StartupError("\"{}\"{} must be {}, not {}", key,
                       type.is_string() ? " of " + type.as_string() : "", wanted,
                       object[key].kind());
  }
  return object[key];
}

}  // namespace

std::string string_field(const Json& object, std::string_view key,
                         std::optional<std::string_view> fallback) {
  if (fallback && object[key].is_null()) {
    return std::string(*fallback);
  }
  return checked(object, key, object[key].is_string(), "a string").as_string();
}

bool bool_field(const Json& object, std::string_view key, bool fallback) {
  if (object[key].is_null()) {
    return fallback;
  }
  return checked(object, key, object[key].is_bool(), "a boolean").as_bool();
}

int count_field(const Json& object, std::string_view key) {
  const int64_t count = object[key].is_integer() ? object[key].as_integer() : -1;
  checked(object, key, count >= 0 && count <= std::numeric_limits<int>::max(), "a count");
  return static_cast<int>(count);
}

const Json::Array& list_field(const Json& object, std::string_view key) {
  static const Json::Array empty;
  if (object[key].is_null()) {
    return empty;
  }
  return checked(object, key, object[key].is_array(), "a list").as_array();
}

std::vector<const Json*> steps_of(const Json& component, std::string_view list_key) {
  if (component.is_null()) {
    return {};
  }
  if (string_field(component, "type") != "Sequence") {
    return {&component};
  }
  std::vector<const Json*> steps;
  for (const Json& part : list_field(component, list_key)) {
    const std::vector<const Json*> inner = steps_of(part, list_key);
    steps.insert(steps.end(), inner.begin(), inner.end());
  }
  return steps;
}

}  // namespace sapwood::tokenization
