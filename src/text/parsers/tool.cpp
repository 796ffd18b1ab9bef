#include "text/parsers/tool.h"

#include <span>

#include "base/json_pointer.h"

namespace sapwood {
namespace {

// References may form cycles.
constexpr int kMaxVisitedSchemas = 256;

std::span<const Json> items_of(const Json& value) {
  return value.is_array() ? std::span(value.as_array())
                          : std::span(&value, value.is_null() ? 0 : 1);
}

void add_type(const Json& type, ValueKinds& kinds) {
  kinds.string |= type == Json("string");
  kinds.number |= type == Json("integer") || type == Json("number");
  kinds.constant |= type == Json("boolean") || type == Json("null");
  kinds.list |= type == Json("array");
  kinds.object |= type == Json("object");
}

void add_choice(const Json& value, ValueKinds& kinds) {
  kinds.string |= value.is_string();
  kinds.number |= value.is_number();
  kinds.constant |= value.is_bool() || value.is_null();
  kinds.list |= value.is_array();
  kinds.object |= value.is_object();
  kinds.is_shaped = true;
}

void add_schema(const Json& root, const Json& schema, int& visited, ValueKinds& kinds) {
  if (++visited > kMaxVisitedSchemas) {
    return;
  }
  for (const Json& type : items_of(schema["type"])) {
    add_type(type, kinds);
  }
  for (const Json& value : items_of(schema["enum"])) {
    add_choice(value, kinds);
  }
  if (const Json* value = schema.find("const")) {
    add_choice(*value, kinds);
  }
  for (const char* key : {"pattern", "format", "maxLength"}) {
    kinds.is_shaped |= schema.find(key) != nullptr;
  }
  for (const char* key : {"anyOf", "oneOf", "allOf"}) {
    for (const Json& branch : items_of(schema[key])) {
      add_schema(root, branch, visited, kinds);
    }
  }
  if (schema["$ref"].is_string()) {
    add_schema(root, follow_reference(root, schema["$ref"].as_string()), visited, kinds);
  }
}

}  // namespace

ValueKinds kinds_of_parameter(const Json& parameters, std::string_view name) {
  const Json& reference = parameters["$ref"];
  const Json& object =
      reference.is_string() ? follow_reference(parameters, reference.as_string()) : parameters;
  const Json* schema = object["properties"].find(name);
  ValueKinds kinds;
  int visited = 0;
  add_schema(parameters, schema != nullptr ? *schema : object["additionalProperties"], visited,
             kinds);
  const bool is_known =
      kinds.string || kinds.number || kinds.constant || kinds.list || kinds.object;
  return is_known ? kinds : ValueKinds::any();
}

}  // namespace sapwood
